#include "server/daemon/daemon.h"

int main(int argc, char** argv) {
  return planetrace::RunDaemon(argc, argv, planetrace::MachineClock());
}
