/* The least of an NVML that shows one GPU. The one in tests/fakes needs this machine's glibc. */

#include <gnu/libc-version.h>
#include <stdio.h>

/* NOLINTBEGIN(readability-*): the names are NVML's. */
int nvmlInit_v2(void) { return 0; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = 1;
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** device) {
  *device = (void*)nvmlInit_v2;
  return index == 0 ? 0 : 2;
}

int nvmlDeviceGetUUID(void* device, char* text, unsigned size) {
  snprintf(text, size, "GPU-%p", device);
  return 0;
}

/* It tells the test which glibc the daemon runs on. */
int nvmlSystemGetDriverVersion(char* text, unsigned size) {
  snprintf(text, size, "glibc-%s", gnu_get_libc_version());
  return 0;
}
/* NOLINTEND(readability-*) */
