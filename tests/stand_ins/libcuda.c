// Stands in for NVIDIA's driver, as far as choosing a package and a device goes.
#include <stdlib.h>

static int number(const char* variable) {
  const char* value = getenv(variable);
  return value ? atoi(value) : 0;
}

int cuDriverGetVersion(int* version) {
  *version = number("DRIVER_VERSION");
  return 0;
}

int cuInit(unsigned flags) { return number("DRIVER_STATUS"); }

int cuGetErrorString(int status, const char** text) {
  *text = status == 100 ? "no CUDA-capable device is detected" : NULL;
  return *text ? 0 : 1;
}

// When this library is preloaded, MLX seems to have brought the NVRTC of this CUDA.
int nvrtcVersion(int* major, int* minor) {
  *major = number("NVRTC_MAJOR");
  return 0;
}
