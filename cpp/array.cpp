// Making, inspecting and evaluating arrays.
#include <algorithm>
#include <iterator>
#include <unordered_set>

#include "mlx/compile_impl.h"
#include "mlx/primitives.h"
#include "mlx/scheduler.h"
#include "mlx/transforms.h"
#include "tailrace-mlx/src/bridge.rs.h"

namespace tailrace {

namespace {

// In the order of Rust's `Dtype`.
constexpr mx::Dtype dtypes[] = {mx::bool_, mx::uint8, mx::uint32, mx::int32, mx::float16, mx::bfloat16, mx::float32};

class Failure : public mx::UnaryPrimitive {
 public:
  using UnaryPrimitive::UnaryPrimitive;
  void eval_cpu(const RawList&, Raw&) override { throw std::runtime_error("[Failure] injected while evaluating"); }
  void eval_gpu(const RawList& inputs, Raw& output) override { eval_cpu(inputs, output); }
  const char* name() const override { return "Failure"; }
};

// Fails on its stream's thread after it has been queued, as a Metal command buffer does.
class LateFailure : public mx::UnaryPrimitive {
 public:
  using UnaryPrimitive::UnaryPrimitive;
  void eval_cpu(const RawList& inputs, Raw& output) override {
    output.copy_shared_buffer(inputs[0]);
    mx::scheduler::enqueue(stream(), [] { throw std::runtime_error("[LateFailure] injected on the stream"); });
  }
  void eval_gpu(const RawList& inputs, Raw& output) override { eval_cpu(inputs, output); }
  const char* name() const override { return "LateFailure"; }
};

}  // namespace

mx::Dtype to_dtype(uint8_t code) { return dtypes[code]; }

Handle share(const Raw& array) { return own(array); }

Ints shape(const Raw& array) { return {array.shape().data(), array.ndim()}; }

uint8_t dtype(const Raw& array) { return std::find(std::begin(dtypes), std::end(dtypes), array.dtype()) - dtypes; }

size_t id(const Raw& array) { return array.id(); }

bool is_scheduled(const Raw& array) { return array.status() != Raw::Status::unscheduled; }

bool is_ready(const Raw& array) { return array.is_available(); }

bool is_row_major(const Raw& array) { return array.flags().row_contiguous; }

bool is_foreign(const Raw& array) { return array.data_shared_ptr() && !array.data_shared_ptr()->is_owned(); }

bool is_unique(const Raw& array) { return array.is_donatable(); }

Handle allocate(Ints dims, uint8_t code) {
  size_t bytes = to_dtype(code).size();
  for (int32_t dim : dims) bytes *= dim;
  auto array = own(Raw(mx::allocator::malloc(bytes), to_shape(dims), to_dtype(code)));
  if (bytes > 0 && !array->buffer().ptr()) {
    throw std::runtime_error("out of memory while allocating " + std::to_string(bytes) + " bytes");
  }
  return array;
}

uint8_t* host_address(const Raw& array) {
  Raw handle = array;
  handle.eval();
  return handle.data<uint8_t>();
}

void evaluate(const RawList& arrays, bool wait) { wait ? mx::eval(arrays) : mx::async_eval(arrays); }

rust::Vec<Node> pending_nodes(const RawList& arrays) {
  rust::Vec<Node> nodes;
  std::unordered_set<size_t> seen;
  for (RawList stack = arrays; !stack.empty();) {
    Raw array = std::move(stack.back());
    stack.pop_back();
    if (is_scheduled(array) || !array.has_primitive() || !seen.insert(array.id()).second) continue;
    for (const Raw& sibling : array.siblings()) seen.insert(sibling.id());
    Node node{array.id(), array.primitive().name(), {}};
    for (const Raw& input : array.inputs()) {
      node.inputs.push_back(input.id());
      stack.push_back(input);
    }
    nodes.push_back(std::move(node));
  }
  return nodes;
}

// The public `mx::compile` would forget its traces when the function is dropped. This form keeps them under `id`.
Handle compiled(const Traced& function, size_t id, bool shapeless, const RawList& inputs) {
  std::function<RawList(const RawList&)> trace = [&](const RawList& tracers) { return RawList{*function.trace(tracers)}; };
  return own(mx::detail::compile(trace, id, shapeless)(inputs).at(0));
}

Handle fail_when_evaluated(const Raw& array) {
  auto failure = std::make_shared<Failure>(mx::default_stream(mx::default_device()));
  return own(Raw(array.shape(), array.dtype(), failure, {array}));
}

Handle fail_on_stream(const Raw& array) {
  auto failure = std::make_shared<LateFailure>(mx::default_stream(mx::Device::cpu));
  return own(Raw(array.shape(), array.dtype(), failure, {array}));
}

}  // namespace tailrace
