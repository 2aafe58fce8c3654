// Kernels, cuBLAS's among them. They are counted and dropped: kernels.cpp computes their results.
#pragma once
#include "report.h"

namespace {

// Counts a launch, and says whether it is part of a rehearsal.
bool rehearsed(const char* counter) {
  emu::count(counter);
  return emu::rehearsal().on && (emu::rehearsal().launched = true);
}

cudaError_t launch(const void* kernel) {
  need_context();
  if (rehearsed("kernels")) return cudaSuccess;
  const char* symbol = S.kernel_names.count(kernel) ? S.kernel_names[kernel] : "of unknown name";
  if (strstr(symbol, "spin_kernel")) return cudaSuccess;  // torch.cuda._sleep
  const char* readable = abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr);
  emu::fault("not emulated: the kernel " + string(readable ? readable : symbol).substr(0, 300));
  return fail(cudaErrorNotSupported);
}

int not_supported() { return cudaErrorNotSupported; }

}  // namespace

namespace emu {

Rehearsal& rehearsal() {
  thread_local Rehearsal mine;
  return mine;
}

}  // namespace emu

extern "C" {

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaMemcpyToSymbol)

void __cudaRegisterFunction(void**, const void* stub, char*, const char* name) {
  S.kernel_names[stub] = name;
}

int __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return 0;
}

cudaError_t __cudaLaunchKernel(const void* kernel) { return launch(kernel); }

cudaError_t cudaLaunchKernel(const void* kernel) { return launch(kernel); }

cudaError_t cudaLaunchKernelExC(const void*, const void* kernel) { return launch(kernel); }
ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 4)

int cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  *out = {};
  out->maxThreadsPerBlock = 1024;
  out->numRegs = 32;
  out->ptxVersion = out->binaryVersion = 90;
  return 0;
}

int cuModuleLoadData(void** module) {
  *module = &S;
  return 0;
}

int cuModuleGetFunction(void** function) {
  *function = &S;
  return 0;
}

int cuLaunchKernel() { return launch(nullptr); }

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                     unsigned long long, int* status) {
  *function = dlsym(RTLD_DEFAULT, name) ?: reinterpret_cast<void*>(not_supported);
  if (status) *status = 0;
  return 0;
}

// ---- cuBLAS

#define MAKES(name) \
  int name(void** handle) { return *handle = &S, 0; }
#define LAUNCHES(name) \
  int name() { return launch(nullptr); }
MAKES(cublasCreate_v2)
MAKES(cublasLtMatmulDescCreate)
MAKES(cublasLtMatmulPreferenceCreate)
MAKES(cublasLtMatrixLayoutCreate)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetSmCountTarget)
SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* found) {
  *found = 1;
  return 0;
}
LAUNCHES(cublasLtMatmul)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasDotEx)
#define PRODUCTS(t)            \
  LAUNCHES(cublas##t##gemm_v2) \
  LAUNCHES(cublas##t##gemv_v2) \
  LAUNCHES(cublas##t##gemmStridedBatched)
PRODUCTS(S)
PRODUCTS(D)
PRODUCTS(C)
PRODUCTS(Z)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasDdot_v2)
LAUNCHES(cublasCdotc_v2)
LAUNCHES(cublasCdotu_v2)
LAUNCHES(cublasZdotc_v2)
LAUNCHES(cublasZdotu_v2)

}  // extern "C"
