// Preloaded into the mpirun that the trainer starts. Open MPI's launcher binds its port to every
// interface: its settings choose only the addresses that it advertises. This `bind` interposes on
// libc's, and restricts "any address" to loopback.
#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>

// The label gives it libc's name without libc's prototype, whose types vary with the feature
// macros.
__attribute__((visibility("default"))) int bind_to_loopback(int socket, const void *address,
                                                            socklen_t length) __asm__("bind");

int bind_to_loopback(int socket, const void *address, socklen_t length) {
  struct sockaddr_in v4;
  struct sockaddr_in6 v6;
  int family = address && length >= sizeof v4 ? ((const struct sockaddr *)address)->sa_family : 0;
  if (family == AF_INET) {
    v4 = *(const struct sockaddr_in *)address;
    if (v4.sin_addr.s_addr == htonl(INADDR_ANY))
      v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    address = &v4;
    length = sizeof v4;
  } else if (family == AF_INET6 && length >= sizeof v6) {
    v6 = *(const struct sockaddr_in6 *)address;
    if (IN6_IS_ADDR_UNSPECIFIED(&v6.sin6_addr))
      v6.sin6_addr = in6addr_loopback;
    address = &v6;
    length = sizeof v6;
  }
  return (int)syscall(SYS_bind, socket, address, length);
}
