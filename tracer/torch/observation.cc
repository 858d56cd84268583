#include "tracer/torch/observation.h"

#include <pthread.h>

namespace planetrace::agent {

__thread SpareObservations spare_observations __attribute__((tls_model("initial-exec")));

namespace {

constexpr uint32_t kMostSpareObservations = 16;  // Operators seldom nest deeper.

pthread_once_t spares_key_once = PTHREAD_ONCE_INIT;
pthread_key_t spares_key;
bool has_spares_key;

void FreeSpareObservations(void* /*unused*/) {
  spare_observations.room = 0;
  while (SpareObservations::Block* const block = spare_observations.first) {
    spare_observations.first = block->next;
    free(block);
  }
}

}  // namespace

void KeepSpareObservations() {
  pthread_once(&spares_key_once, [] {
    has_spares_key = pthread_key_create(&spares_key, FreeSpareObservations) == 0;
  });
  if (has_spares_key && pthread_getspecific(spares_key) == nullptr &&
      pthread_setspecific(spares_key, &spare_observations) == 0) {
    spare_observations.room = kMostSpareObservations;
  }
}

}  // namespace planetrace::agent
