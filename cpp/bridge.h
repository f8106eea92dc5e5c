// The C++ side of crates/mlx/src/bridge.rs.
#pragma once

#include <memory>
#include <vector>

#include "mlx/array.h"
#include "rust/cxx.h"

namespace tailrace {

namespace mx = mlx::core;

using Raw = mx::array;
using RawList = std::vector<mx::array>;
using Handle = std::unique_ptr<Raw>;
using Ints = rust::Slice<const int32_t>;

enum class Unary : uint8_t;
enum class Binary : uint8_t;
enum class AlongAxis : uint8_t;
struct Memory;
struct Node;
struct Owner;
struct Traced;

inline Handle own(Raw array) { return std::make_unique<Raw>(std::move(array)); }
inline mx::Shape to_shape(Ints dims) { return mx::Shape(dims.data(), dims.data() + dims.size()); }
mx::Dtype to_dtype(uint8_t code);

inline std::unique_ptr<RawList> new_list() { return std::make_unique<RawList>(); }
inline void push(RawList& list, const Raw& array) { list.push_back(array); }
inline Handle item(const RawList& list, size_t index) { return own(list.at(index)); }

// array.cpp
Handle share(const Raw& array);
Ints shape(const Raw& array);
uint8_t dtype(const Raw& array);
size_t id(const Raw& array);
bool is_scheduled(const Raw& array);
bool is_ready(const Raw& array);
bool is_row_major(const Raw& array);
bool is_foreign(const Raw& array);
bool is_unique(const Raw& array);
Handle allocate(Ints shape, uint8_t dtype);
uint8_t* host_address(const Raw& array);
void evaluate(const RawList& arrays, bool wait);
rust::Vec<Node> pending_nodes(const RawList& arrays);
Handle compiled(const Traced& function, size_t id, bool shapeless, const RawList& inputs);
Handle fail_when_evaluated(const Raw& array);
Handle fail_on_stream(const Raw& array);

// ops.cpp
Handle unary(Unary op, const Raw& a);
Handle binary(Binary op, const Raw& a, const Raw& b);
Handle along_axis(AlongAxis op, const Raw& a, int32_t axis);
Handle zeros(Ints shape, uint8_t dtype);
Handle count_to(int32_t end);
Handle cast(const Raw& a, uint8_t dtype);
Handle contiguous(const Raw& a);
Handle reshape(const Raw& a, Ints shape);
Handle transpose(const Raw& a, Ints axes);
Handle slice(const Raw& a, Ints start, Ints stop);
std::unique_ptr<RawList> split(const Raw& a, Ints cuts, int32_t axis);
Handle slice_update(const Raw& a, const Raw& update, Ints start, Ints stop);
Handle concatenate(const RawList& arrays, int32_t axis);
Handle select(const Raw& condition, const Raw& yes, const Raw& no);
Handle take(const Raw& a, const Raw& indices, int32_t axis);
Handle take_along(const Raw& a, const Raw& indices, int32_t axis);
Handle put_along(const Raw& a, const Raw& indices, const Raw& values, int32_t axis);
Handle add_along(const Raw& a, const Raw& indices, const Raw& values, int32_t axis);
Handle arg_partition(const Raw& a, int32_t kth);
Handle depthwise_conv(const Raw& a, const Raw& weight);
Handle gather_matmul(const Raw& a, const Raw& b, const Raw& indices, bool sorted);
std::unique_ptr<RawList> quantize(const Raw& a, int32_t group, int32_t bits);
Handle dequantize(const RawList& quantized, int32_t group, int32_t bits);
Handle quantized_matmul(const Raw& a, const RawList& quantized, int32_t group, int32_t bits);
Handle gather_quantized_matmul(
    const Raw& a, const RawList& quantized, int32_t group, int32_t bits, const Raw& indices, bool sorted);
Handle normalize(const Raw& a, bool centered, const RawList& weight_and_bias, float eps);
Handle rope(const Raw& a, const Raw& periods, bool interleaved, const Raw& offsets);
Handle attention(
    const Raw& q, const Raw& k, const Raw& v, float scale, bool causal, int32_t window, const RawList& mask,
    const RawList& sinks);
bool is_fused_attention(const Raw& a);
std::unique_ptr<RawList> gated_delta(const RawList& inputs);

// device.cpp
rust::String version();
bool has_gpu();
void use_device(bool gpu);
bool uses_gpu();
rust::String gpu_name();
size_t gpu_memory();
size_t compute_capability_major();
void synchronize();

// memory.cpp
Memory memory();
void reset_peak_memory();
void limit_memory(size_t total, size_t pool);
void wire_memory(size_t bytes);
void clear_pool();

// cuda_interop.cpp
size_t cuda_stream();
uint64_t cuda_address(const Raw& array);
Handle cuda_wrap(uint64_t address, Ints shape, uint8_t dtype, rust::Box<Owner> owner);

}  // namespace tailrace
