// Stands in for the parts of libcuda that tailrace calls. All work is done by the time that its call returns.
#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <utility>

#include "../ptx/kernel.h"
#include "device.h"

struct CUfunc_st : Kernel {};

struct CUmod_st {
  std::map<std::string, CUfunc_st> kernels;
};

struct CUgraph_st {
  std::vector<std::function<void()>> work;
};

struct CUgraphExec_st : CUgraph_st {};

namespace {

std::mutex lock;
thread_local CUgraph capturing;

int setting(const char* name, int otherwise) { return std::getenv(name) ? std::atoi(std::getenv(name)) : otherwise; }

int most_shared_bytes() { return capability() == 90 ? 232448 : capability() == 80 ? 166912 : 101376; }

CUresult guarded(const std::function<void()>& work) {
  std::lock_guard guard(lock);
  try {
    work();
    return CUDA_SUCCESS;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "emulated GPU: %s\n", error.what());
    return CUDA_ERROR_LAUNCH_FAILED;
  }
}

// For what a capture forbids, or what tailrace must never leave in a graph.
CUresult uncaptured(const std::function<void()>& work) {
  return capturing ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : guarded(work);
}

CUresult copy(void* target, const void* source, size_t bytes, CUdeviceptr on_device) {
  return uncaptured([&] {
    global_memory::find(on_device, bytes);
    std::memmove(target, source, bytes);
    end_overlap();
  });
}

template <typename T, typename Value>
CUresult give(T* target, Value value) {
  *target = T(value);
  return CUDA_SUCCESS;
}

bool fits(const CUlaunchConfig& config, const Kernel& kernel) {
  bool block_fits = config.blockDimX <= kernel.most_threads && config.blockDimY * config.blockDimZ == 1;
  bool grid_fits = config.gridDimY < 65536 && config.gridDimZ < 65536;
  return block_fits && grid_fits && config.sharedMemBytes <= kernel.most_dynamic_shared_bytes;
}

}  // namespace

int capability() { return setting("EMULATED_CAPABILITY", 90); }

int enqueue(std::function<void()> work) {
  if (!capturing) return guarded(work);
  capturing->work.push_back(std::move(work));
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
// NVRTC looks for the driver's cache through this.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDriverGetVersion(int* version) { return give(version, CUDA_VERSION); }
CUresult cuGetErrorString(CUresult, const char** text) { return give(text, "the emulated GPU refused"); }
CUresult cuGetErrorName(CUresult error, const char** text) { return cuGetErrorString(error, text); }
CUresult cuStreamGetCtx(CUstream, CUcontext* context) { return give(context, &lock); }
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return give(device, 0); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return give(value, capability() / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return give(value, capability() % 10);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return give(value, most_shared_bytes());
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return give(value, setting("EMULATED_MULTIPROCESSORS", 16));
    case CU_DEVICE_ATTRIBUTE_INTEGRATED:
      return give(value, 0);
    default:
      return CUDA_ERROR_NOT_SUPPORTED;
  }
}

CUresult cuStreamSynchronize(CUstream) { return uncaptured(end_overlap); }
CUresult cuStreamQuery(CUstream) { return CUDA_SUCCESS; }
CUresult cuEventCreate(CUevent* event, unsigned) { return give(event, &lock); }
CUresult cuEventRecord(CUevent, CUstream) { return uncaptured(end_overlap); }
CUresult cuEventQuery(CUevent) { return CUDA_SUCCESS; }
CUresult cuEventSynchronize(CUevent) { return CUDA_SUCCESS; }
CUresult cuEventDestroy(CUevent) { return CUDA_SUCCESS; }

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps*) { return give(pool, &lock); }
CUresult cuMemPoolDestroy(CUmemoryPool) { return CUDA_SUCCESS; }
CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, void*) { return CUDA_SUCCESS; }
CUresult cuMemPoolTrimTo(CUmemoryPool, size_t) { return CUDA_SUCCESS; }
// Nothing is kept for reuse.
CUresult cuMemPoolGetAttribute(CUmemoryPool, CUmemPool_attribute, void* bytes) { return give((u64*)bytes, 0); }
CUresult cuMemAllocHost(void** memory, size_t bytes) { return give(memory, std::malloc(bytes)); }
CUresult cuMemFreeHost(void* memory) {
  return guarded([=] { std::free(memory); });
}
CUresult cuMemFree(CUdeviceptr address) {
  return guarded([=] { global_memory::release(address); });
}
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream) {
  return uncaptured([=] { global_memory::release(address); });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t bytes, CUmemoryPool, CUstream) {
  if (bytes > MEMORY_BYTES) return CUDA_ERROR_OUT_OF_MEMORY;
  return uncaptured([=] { *address = CUdeviceptr(global_memory::allocate(bytes)); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t bytes, CUstream) {
  return copy((void*)target, source, bytes, target);
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t bytes, CUstream) {
  return copy(target, (void*)source, bytes, source);
}

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream) {
  return copy((void*)target, (void*)source, bytes, target);
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t bytes, CUstream) {
  return CUresult(enqueue([=] {
    global_memory::find(target, bytes);
    std::memset((void*)target, value, bytes);
    end_overlap();
  }));
}

CUresult cuModuleLoadData(CUmodule* module, const void* ptx) {
  return uncaptured([=] {
    auto loaded = std::make_unique<CUmod_st>();
    for (auto& [name, kernel] : parse_ptx(static_cast<const char*>(ptx))) loaded->kernels[name] = {std::move(kernel)};
    *module = loaded.release();
  });
}

CUresult cuModuleUnload(CUmodule module) {
  return guarded([=] { delete module; });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return module->kernels.contains(name) ? give(function, &module->kernels[name]) : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  if (attribute != CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES) return CUDA_ERROR_NOT_SUPPORTED;
  return give(value, function->static_shared_bytes);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int bytes) {
  if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) return CUDA_SUCCESS;
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_NOT_SUPPORTED;
  if (bytes + int(function->static_shared_bytes) > most_shared_bytes()) return CUDA_ERROR_INVALID_VALUE;
  return give(&function->most_dynamic_shared_bytes, bytes);
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t* offset, size_t* bytes) {
  if (index >= function->parameters.size()) return CUDA_ERROR_INVALID_VALUE;
  *offset = function->parameters[index].offset;
  return give(bytes, function->parameters[index].bytes);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void**) {
  if (!fits(*config, *function)) return CUDA_ERROR_INVALID_VALUE;
  std::array grid{config->gridDimX, config->gridDimY, config->gridDimZ};
  // The only attribute that tailrace sets is the one for overlap.
  Launch launch{function, grid, config->blockDimX, config->sharedMemBytes, config->numAttrs > 0, {}};
  for (auto [offset, bytes] : function->parameters) {
    launch.arguments.resize(offset + bytes);
    std::memcpy(&launch.arguments[offset], *arguments++, bytes);
  }
  return CUresult(enqueue([=] {
    static const bool traces = setting("EMULATED_TRACE", 0);
    u64 instructions = run(launch);
    if (!traces) return;
    std::fprintf(stderr, "%s: %u by %u by %u blocks of %u threads, %lu instructions\n", function->name.c_str(), grid[0],
                 grid[1], grid[2], launch.threads, instructions);
  }));
}

CUresult cuStreamBeginCapture(CUstream, CUstreamCaptureMode) { return give(&capturing, new CUgraph_st); }
CUresult cuStreamEndCapture(CUstream, CUgraph* graph) { return give(graph, std::exchange(capturing, nullptr)); }
CUresult cuGraphDestroy(CUgraph graph) {
  return guarded([=] { delete graph; });
}
CUresult cuGraphExecDestroy(CUgraphExec graph) {
  return guarded([=] { delete graph; });
}
CUresult cuGraphUpload(CUgraphExec, CUstream) { return CUDA_SUCCESS; }

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return give(executable, new CUgraphExec_st{*graph});
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream) {
  return uncaptured([=] {
    end_overlap();
    for (auto& work : graph->work) work();
    end_overlap();
  });
}
