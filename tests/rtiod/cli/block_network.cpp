// An LD_PRELOAD library that logs each outgoing IP connection and name lookup to $NETWORK_LOG, and makes it fail.
// Unlike a Python audit hook, it also covers native libraries and child processes.
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <dlfcn.h>
#include <netdb.h>
#include <sys/socket.h>

static void log_call(const char *function, const char *detail) {
  FILE *log = fopen(getenv("NETWORK_LOG"), "a");
  fprintf(log, "%s %s\n", function, detail);
  fclose(log);
}

static bool block_address(const char *function, const sockaddr *address) {
  if (!address || (address->sa_family != AF_INET && address->sa_family != AF_INET6)) return false;
  log_call(function, "");
  errno = ENETUNREACH;
  return true;
}

#define ORIGINAL(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

extern "C" int connect(int socket, const sockaddr *address, socklen_t length) {
  return block_address("connect", address) ? -1 : ORIGINAL(connect)(socket, address, length);
}

extern "C" ssize_t sendto(int socket, const void *data, size_t size, int flags, const sockaddr *address,
                          socklen_t length) {
  return block_address("sendto", address) ? -1 : ORIGINAL(sendto)(socket, data, size, flags, address, length);
}

extern "C" int getaddrinfo(const char *host, const char *service, const addrinfo *hints, addrinfo **result) {
  addrinfo numeric = hints ? *hints : addrinfo{};
  numeric.ai_flags = (numeric.ai_flags | AI_NUMERICHOST) & ~AI_ADDRCONFIG;
  int status = ORIGINAL(getaddrinfo)(host, service, &numeric, result);
  if (status) log_call("getaddrinfo", host ? host : "");
  return status;
}
