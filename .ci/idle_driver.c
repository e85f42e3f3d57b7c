// The parts of a CUDA driver that describe a GPU. With every other function doing nothing, that is
// enough for kernels to be compiled. MAJOR is the driver's version of CUDA.

#include <stdlib.h>
#include <string.h>

enum { CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, MULTIPROCESSORS = 16 };
enum { NOT_SUPPORTED = 801 };

int cuDriverGetVersion(int *version) {
    *version = MAJOR * 1000 + 80;
    return 0;
}

int cuDeviceGetCount(int *count) {
    *count = 1;
    return 0;
}

int cuDeviceGetName(char *name, int len, int device) {
    strncpy(name, "Idle GPU", len);
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    switch (attribute) {
    case CAPABILITY_MAJOR: *value = 8; break;
    case CAPABILITY_MINOR: *value = 9; break;
    case MULTIPROCESSORS: *value = 60; break;
    default: *value = 0;
    }
    return 0;
}

int cuDeviceTotalMem_v2(size_t *bytes, int device) {
    *bytes = 16ul << 30;
    return 0;
}

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    *free = *total = 16ul << 30;
    return 0;
}

int cuMemHostAlloc(void **memory, size_t bytes, unsigned flags) {
    *memory = calloc(bytes, 1);
    return 0;
}

// NVRTC asks a driver for its cache of compiled code.
int cuGetExportTable(const void **table, const void *id) {
    return NOT_SUPPORTED;
}
