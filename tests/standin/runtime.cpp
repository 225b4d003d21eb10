// The calls of the CUDA runtime that torch makes, for LD_PRELOAD. torch's own CUDA code runs on top, unchanged.
// Kernels do nothing here: values.py computes their results, and reports the memory that they use.
#include <cstdlib>

#include "model.h"

namespace {

Machine& machine = *new Machine;  // never destroyed, as torch still calls while the process exits
thread_local int current_device = 0;

// As with the real driver, the child of a process that has used a GPU cannot use one.
bool is_bad_fork = false;
const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  is_bad_fork = machine.has_context[0] || machine.has_context[1];
  machine.main_thread = pthread_self();
});

// The null stream, and the two special handles after it, stand for the current device's default stream.
CUstream_st& stream_of(cudaStream_t handle) {
  return (uintptr_t)handle > 2 ? *handle : machine.default_streams[current_device];
}

size_t whole_pages(size_t size) { return (size + 4095) & ~4095ul; }

}  // namespace

#define LOCK std::lock_guard<std::recursive_mutex> lock(machine.mutex)

// Starts every call that would make the real runtime create a context on the current device.
#define NEEDS_CONTEXT                                                                    \
  if (is_bad_fork) return cudaErrorInitializationError;                                  \
  LOCK;                                                                                  \
  machine.calls_off_main_thread += !pthread_equal(pthread_self(), machine.main_thread); \
  machine.has_context[current_device] = true

extern "C" {

// ---- For the Python side

void standin_access(cudaStream_t stream, int device, void* address, size_t size, int writes, const char* operation) {
  LOCK;
  machine.access(machine.enqueue(stream ? *stream : machine.default_streams[device]), address, size, writes, operation);
}

const char* standin_take_faults() {
  LOCK;
  static std::string taken;
  machine.wait_for_all();  // which is when a changed upload shows
  taken = std::move(machine.faults);
  machine.faults.clear();
  return taken.c_str();
}

void standin_set_capacity(size_t bytes) { machine.capacity = bytes; }
long standin_operations() { return machine.launches + machine.copies; }
long standin_calls_off_main_thread() { return machine.calls_off_main_thread; }

// ---- Devices

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInitializationError ? "initialization error" : "other error";
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  *count = visible && !*visible ? 0 : DEVICE_COUNT;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  if (is_bad_fork) return cudaErrorInitializationError;
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  current_device = device;
  NEEDS_CONTEXT;
  return cudaSuccess;
}

// Roughly an A100's, as torch sizes its launches by these.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  strcpy(properties->name, "Stand-in GPU");
  properties->major = 8;
  properties->totalGlobalMem = machine.capacity;
  properties->warpSize = 32;
  properties->multiProcessorCount = 108;
  properties->regsPerMultiprocessor = properties->regsPerBlock = 65536;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->maxBlocksPerMultiProcessor = 32;
  properties->sharedMemPerBlock = 49152;
  for (int axis = 0; axis < 3; axis++) {
    properties->maxThreadsDim[axis] = axis < 2 ? 1024 : 64;
    properties->maxGridSize[axis] = axis == 0 ? INT32_MAX : 65535;
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = 8; break;
    case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
    case cudaDevAttrWarpSize: *value = 32; break;
    default: *value = 1024;
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -3;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  NEEDS_CONTEXT;
  machine.wait_for_all();
  return cudaSuccess;
}

// torch asks the driver for these two, which is why this library goes by the driver's name.
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  LOCK;
  *flags = 0;
  *active = machine.has_context[device];
  return 0;
}

int cuCtxGetCurrent(void** context) {
  *context = &machine;
  return 0;
}

// ---- Memory

cudaError_t cudaMalloc(void** address, size_t size) {
  NEEDS_CONTEXT;
  size = whole_pages(size);
  if (machine.allocated[current_device] + size > machine.capacity) return cudaErrorMemoryAllocation;
  char* start = machine.addresses + machine.addresses_used;
  machine.addresses_used += size;
  machine.allocated[current_device] += size;
  machine.device_blocks[start] = {size, current_device};
  mprotect(machine.values_at(start), size, PROT_READ | PROT_WRITE);
  *address = start;
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  NEEDS_CONTEXT;
  if (!address) return cudaSuccess;
  machine.wait_for_all();
  Block block = machine.device_blocks.extract((char*)address).mapped();
  machine.allocated[block.device] -= block.size;
  madvise(machine.values_at(address), block.size, MADV_DONTNEED);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  NEEDS_CONTEXT;
  *total = machine.capacity;
  *free = machine.capacity - machine.allocated[current_device];
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  NEEDS_CONTEXT;
  *address = aligned_alloc(4096, whole_pages(size));
  machine.pinned_blocks[(char*)*address] = {size, current_device};
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) {
  NEEDS_CONTEXT;
  machine.wait_for_all();
  machine.pinned_blocks.erase((char*)address);
  free(address);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  LOCK;
  *attributes = {};
  if (const Block* block = block_at(machine.device_blocks, address)) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = block->device;
  } else if (block_at(machine.pinned_blocks, address)) {
    attributes->type = cudaMemoryTypeHost;
  }
  return cudaSuccess;
}

// The bytes move at once. The model only notes when a real copy could have run.
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind, cudaStream_t handle) {
  NEEDS_CONTEXT;
  machine.copies++;
  CUstream_st& stream = machine.enqueue(stream_of(handle));
  if (machine.is_device_address(source)) machine.access(stream, source, size, false, "memcpy");
  if (machine.is_device_address(target)) machine.access(stream, target, size, true, "memcpy");
  if (block_at(machine.pinned_blocks, source)) {
    machine.uploads.push_back({(char*)source, std::string((char*)source, size), stream.id, stream.clock[stream.id]});
  }
  memmove(machine.values_at(target), machine.values_at(source), size);
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t size, cudaStream_t stream) {
  NEEDS_CONTEXT;
  machine.access(machine.enqueue(stream_of(stream)), address, size, true, "memset");
  memset(machine.values_at(address), value, size);
  return cudaSuccess;
}

// ---- Streams

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  NEEDS_CONTEXT;
  *stream = new CUstream_st{machine.stream_count++};
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  NEEDS_CONTEXT;
  machine.wait_for(stream_of(stream).clock);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  NEEDS_CONTEXT;
  return machine.is_done(stream_of(stream).clock) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  NEEDS_CONTEXT;
  join(stream_of(stream).clock, event->clock);
  return cudaSuccess;
}

// No graph is ever being captured.
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  NEEDS_CONTEXT;
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

// ---- Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  NEEDS_CONTEXT;
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  NEEDS_CONTEXT;
  *event = {stream_of(stream).clock};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  LOCK;
  machine.wait_for(event->clock);
  return cudaSuccess;
}

// An event that is polled often enough gets done, so that polling loops end and torch's caches stay bounded.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  LOCK;
  if (++event->times_polled > 200) machine.wait_for(event->clock);
  return machine.is_done(event->clock) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 1;
  return cudaSuccess;
}

// ---- Kernels

// The `<<<grid, block>>>` syntax calls this first, and skips the launch if it returns anything but 0.
unsigned __cudaPushCallConfiguration(dim3 grid, dim3, size_t, void*) {
  LOCK;
  machine.launches++;
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535) machine.faults += "invalid launch grid\n";
  return 1;
}

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  LOCK;
  machine.launches++;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) {
  LOCK;
  machine.launches++;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 80;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

}  // extern "C"
