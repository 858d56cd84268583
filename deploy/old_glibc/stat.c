/* glibc exports these only from 2.33. On x86-64 and AArch64 its structs are both the kernel's. */

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* NOLINTBEGIN(readability-*): the names are libc's. */
static int StatAt(int folder, const char* path, void* info, int flags) {
  return (int)syscall(SYS_newfstatat, folder, path, info, flags);
}

int stat(const char* path, struct stat* info) { return StatAt(AT_FDCWD, path, info, 0); }
int stat64(const char* path, struct stat64* info) { return StatAt(AT_FDCWD, path, info, 0); }

int lstat(const char* path, struct stat* info) {
  return StatAt(AT_FDCWD, path, info, AT_SYMLINK_NOFOLLOW);
}
int lstat64(const char* path, struct stat64* info) {
  return StatAt(AT_FDCWD, path, info, AT_SYMLINK_NOFOLLOW);
}

int fstat(int fd, struct stat* info) { return (int)syscall(SYS_fstat, fd, info); }
int fstat64(int fd, struct stat64* info) { return (int)syscall(SYS_fstat, fd, info); }

int fstatat(int folder, const char* path, struct stat* info, int flags) {
  return StatAt(folder, path, info, flags);
}

int mknod(const char* path, mode_t mode, dev_t device) {
  return (int)syscall(SYS_mknodat, AT_FDCWD, path, mode, device);
}
/* NOLINTEND(readability-*) */
