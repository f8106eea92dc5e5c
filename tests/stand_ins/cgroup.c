// Preloaded, this reads a process's `cgroup` and `mountinfo` from its working folder in place of /proc.
#define _GNU_SOURCE
#include <fcntl.h>
#include <fnmatch.h>
#include <string.h>

int open64(const char* path, int flags, ...) {
  if (!fnmatch("/proc/*/cgroup", path, 0) || !fnmatch("/proc/*/mountinfo", path, 0)) path = strrchr(path, '/') + 1;
  return openat(AT_FDCWD, path, flags, 0600);
}
