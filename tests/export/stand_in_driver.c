/* Stands in for NVIDIA's driver: one GPU of 114 multiprocessors, which prints each launch and runs nothing. */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int contexts; /* pushed, or made current by the runtime */
#define NEED_CONTEXT if (contexts < 1) return CUDA_ERROR_INVALID_CONTEXT

typedef struct {
  char name[128];
  const unsigned char *cubin;
  int shared_bytes;
} Function;

int cudaSetDevice(int device) { return contexts = 1, 0; }
int cudaGetDevice(int *device) { return *device = 0; }

CUresult cuInit(unsigned flags) { return 0; }
CUresult cuGetErrorString(CUresult error, const char **text) {
  return *text = error == CUDA_ERROR_INVALID_DEVICE ? "invalid device" : "misuse", 0;
}
CUresult cuDeviceGet(CUdevice *device, int index) { return (*device = index) ? CUDA_ERROR_INVALID_DEVICE : 0; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { return strcpy(name, "Stand-in"), 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return *context = (CUcontext)&contexts, 0; }
CUresult cuCtxPushCurrent(CUcontext context) { return contexts++, context != (CUcontext)&contexts; }
CUresult cuCtxPopCurrent(CUcontext *context) { return contexts--, 0; }
CUresult cuModuleUnload(CUmodule module) { return 0; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  const int capability = atoi(getenv("CAPABILITY"));
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = capability / 10, 0;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return *value = capability % 10, 0;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return *value = 227 * 1024, 0;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return *value = 114, 0;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuMemsetD8Async(CUdeviceptr memory, unsigned char byte, size_t size, CUstream stream) {
  NEED_CONTEXT;
  return memset((void *)memory, byte, size), 0;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  NEED_CONTEXT;
  return *module = (CUmodule)image, memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : 0;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  Function *made = malloc(sizeof *made);
  *made = (Function){.cubin = (const unsigned char *)module, .shared_bytes = 48 * 1024};
  return strcpy(made->name, name), *function = (CUfunction)made, 0;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) return 0;
  ((Function *)function)->shared_bytes = value;
  return attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
}

/* The map holds all that it was given. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *data,
                                const cuuint64_t *extents, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  NEED_CONTEXT;
  cuuint64_t words[16] = {(cuuint64_t)data, type | rank << 8 | interleave << 12 | swizzle << 16 | promotion << 20 | fill << 24};
  for (cuuint32_t axis = 0; axis < rank && axis < 4; axis++) {
    words[2 + 3 * axis] = extents[axis];
    words[3 + 3 * axis] = axis ? strides[axis - 1] : 0;
    words[4 + 3 * axis] = box[axis] | steps[axis] << 16;
  }
  return memcpy(map, words, sizeof words), (size_t)map % 64 ? CUDA_ERROR_INVALID_VALUE : 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  NEED_CONTEXT;
  const Function *kernel = (const Function *)function;
  if (config->sharedMemBytes > kernel->shared_bytes) return CUDA_ERROR_INVALID_VALUE;
  unsigned long long sum = 0, sections;
  memcpy(&sections, kernel->cubin + 0x28, 8); /* ELF: where the section headers start, after the code */
  for (size_t i = 0; i < sections; i++) sum = sum * 31 + kernel->cubin[i];
  int overlaps = 0, cluster = 1;
  for (const CUlaunchAttribute *one = config->attrs; one < config->attrs + config->numAttrs; one++) {
    if (one->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) cluster = one->value.clusterDim.x;
    if (one->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      overlaps = one->value.programmaticStreamSerializationAllowed;
  }
  printf("launch %s cubin %llx grid %u %u %u block %u %u %u shared %u stream %zu cluster %d overlaps %d", kernel->name,
         sum, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX, config->blockDimY,
         config->blockDimZ, config->sharedMemBytes, (size_t)config->hStream, cluster, overlaps);
  for (char *next = getenv("PARAMETER_BYTES"); *next; parameters++) {
    putchar(' ');
    for (long i = 0, size = strtol(next, &next, 10); i < size; i++) printf("%02x", ((unsigned char *)*parameters)[i]);
  }
  return putchar('\n'), fflush(stdout);
}
