// As much of libcuda.so.1 as Triton's launcher calls. It describes an H100 and hands each launch to driver.py.

#include <cstdint>

#include "cuda.h"

using Handler = int (*)(CUfunction, const unsigned* dimensions, void** parameters);
static Handler handler;
static uintptr_t handles;

template <class T> static CUresult give(T* place, uintptr_t value) {
    *place = (T)value;
    return CUDA_SUCCESS;
}

extern "C" {

void set_launch_handler(Handler given) { handler = given; }

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** parameters, void**) {
    unsigned dimensions[] = {c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->sharedMemBytes};
    // Attributes ask for clusters or cooperative launches.
    if (c->numAttrs || c->gridDimX > INT32_MAX || c->gridDimY > 65535 || c->gridDimZ > 65535)
        return CUDA_ERROR_INVALID_VALUE;
    return handler(function, dimensions, parameters) ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return give(value, 9);
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return give(value, 227 * 1024);
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return give(value, 228 * 1024);
        case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return give(value, 65536);
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return give(value, 132);
        case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return give(value, 32);
        default: return give(value, 0);
    }
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
    return give(value, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}

CUresult cuGetErrorString(CUresult, const char** text) { return give(text, (uintptr_t)"the executor refused the launch"); }
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr pointer) {
    return give((CUdeviceptr*)value, pointer);
}
CUresult cuModuleLoadData(CUmodule* module, const void*) { return give(module, ++handles); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) { return give(function, ++handles); }
CUresult cuDriverGetVersion(int* version) { return give(version, CUDA_VERSION); }
CUresult cuDeviceGet(CUdevice* device, int) { return give(device, 0); }
CUresult cuCtxGetDevice(CUdevice* device) { return give(device, 0); }
CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, 1); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return give(context, 1); }
CUresult cuCtxGetLimit(size_t* value, CUlimit) { return give(value, 0); }
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) { return give(status, 0); }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }
}
