// The GPUs, their properties and contexts, and the last error.
#pragma once
#include "state.h"

namespace emu {

int current_device() { return device; }

}  // namespace emu

extern "C" {

ANSWERS(cudaGetDeviceCount, device_count())
ANSWERS(cudaGetDevice, device)
ANSWERS(cudaDriverGetVersion, 13000)
ANSWERS(cudaRuntimeGetVersion, 13000)
SUCCEEDS(cudaProfilerStart)
SUCCEEDS(cudaProfilerStop)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

cudaError_t cudaSetDevice(int index) {
  if (index < 0 || index >= device_count()) return fail(cudaErrorInvalidDevice);
  device = index;
  need_context();
  return cudaSuccess;
}

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

int cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0; }

int cudaDeviceGetPCIBusId(char* text, int size, int index) {
  snprintf(text, size, "0000:%02x:00.0", index);
  return 0;
}

int cudaGetDeviceProperties(cudaDeviceProp* p, int index) {  // those of an H100
  *p = {};
  strcpy(p->name, "Emulated GPU");
  p->uuid.bytes[0] = p->pciBusID = index;
  p->major = 9;
  p->warpSize = 32;
  p->multiProcessorCount = 132;
  p->maxBlocksPerMultiProcessor = 32;
  p->totalGlobalMem = capacity();
  p->l2CacheSize = 50 << 20;
  p->memoryBusWidth = 5120;
  p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024;
  p->maxThreadsDim[2] = 64;
  p->maxGridSize[0] = INT32_MAX;
  p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->maxThreadsPerMultiProcessor = 2048;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  p->sharedMemPerBlock = 48 << 10;
  p->sharedMemPerBlockOptin = 227 << 10;
  p->sharedMemPerMultiprocessor = 228 << 10;
  p->unifiedAddressing = p->concurrentKernels = p->canMapHostMemory = p->hostRegisterSupported = 1;
  return 0;
}

int cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int index) {
  cudaDeviceProp p;
  cudaGetDeviceProperties(&p, index);
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor:
      *value = p.major;
      break;
    case cudaDevAttrMultiProcessorCount:
      *value = p.multiProcessorCount;
      break;
    case cudaDevAttrMaxGridDimX:
      *value = p.maxGridSize[0];
      break;
    case cudaDevAttrMaxThreadsPerBlock:
      *value = p.maxThreadsPerBlock;
      break;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      *value = p.sharedMemPerBlock;
      break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      *value = p.sharedMemPerBlockOptin;
      break;
    case cudaDevAttrWarpSize:
      *value = p.warpSize;
      break;
    default:
      *value = 0;
  }
  return 0;
}

int cuDevicePrimaryCtxGetState(int index, unsigned* flags, int* active) {
  *flags = 0;
  *active = S.has_context[index];
  return 0;
}

int cuCtxGetCurrent(void** context) {
  *context = &S;
  return 0;
}

int cuDeviceGet(int* out, int index) {
  *out = index;
  return 0;
}

int cuDeviceGetAttribute(int* value, cudaDeviceAttr which, int index) {
  return cudaDeviceGetAttribute(value, which, index);
}

int cuGetErrorString(int, const char** text) {
  *text = "this driver call is not emulated";
  return 0;
}

}  // extern "C"
