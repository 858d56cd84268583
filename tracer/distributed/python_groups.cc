#include "tracer/distributed/python_groups.h"

#include <algorithm>
#include <cstdlib>

#include "tracer/agent/libraries.h"
#include "tracer/agent/system.h"
#include "tracer/distributed/c10d.h"
#include "tracer/distributed/groups.h"
#include "tracer/python/function_wrapper.h"

namespace planetrace::agent {
namespace {

// The C++ object inside an instance of a pybind11 class, which keeps it right after the header.
// Null for an object that is too small to be one, such as the number that stands for "no member".
const void* CppObjectOf(PyObject* object) {
  constexpr int kBasicSizeAt = 32;  // PyTypeObject::tp_basicsize
  constexpr ssize_t kSmallestInstance = sizeof(PyObject) + 3 * sizeof(void*);
  if (FieldAt<ssize_t>(object->type, kBasicSizeAt) < kSmallestInstance) return nullptr;
  return FieldAt<const void*>(object, sizeof(PyObject));
}

bool IsGlooBackend(PyObject* backend) { return TypeNameOf(backend).ends_with("ProcessGroupGloo"); }

// Null if the group has none.
const void* GlooBackendOf(PyObject* group) {
  const Reference devices(python.attribute(group, "_device_types"));
  if (!devices || devices.get()->type != python.list_type) return nullptr;
  for (ssize_t i = 0; i < python.list_size(devices.get()); ++i) {
    const Reference backend(
        python.call_method(group, "_get_backend", "(O)", python.list_item(devices.get(), i)));
    // TORCH_DISTRIBUTED_DEBUG=DETAIL puts a checking backend around the real one.
    const Reference wrapped(AttributeOrNull(backend.get(), "wrapped_pg"));
    PyObject* real = wrapped ? wrapped.get() : backend.get();
    if (real != nullptr && IsGlooBackend(real)) return CppObjectOf(real);
  }
  return nullptr;
}

// -1 unless it is a number.
long NumberOrMinusOne(PyObject* object) {
  const long number = object == nullptr ? -1 : python.as_long(object);
  python.clear_error();
  return number;
}

// `ranks` maps each member's rank in the job to its rank in the group. False unless that fills
// `members`.
bool ReadMembers(PyObject* ranks, std::span<int> members) {
  std::ranges::fill(members, -1);
  PyObject* in_job = nullptr;
  PyObject* in_group = nullptr;
  for (ssize_t at = 0; python.next_dict_item(ranks, &at, &in_job, &in_group) != 0;) {
    const long index = NumberOrMinusOne(in_group);
    const long member = NumberOrMinusOne(in_job);
    if (index < 0 || index >= std::ssize(members) || member < 0 || member > INT_MAX) return false;
    members[index] = static_cast<int>(member);
  }
  return std::ranges::find(members, -1) == members.end();
}

void ReadGroup(PyObject* group, PyObject* ranks, PyObject* names) {
  const Reference name(python.call_method(names, "get", "(O)", group));
  const char* text = name ? python.as_utf8(name.get()) : nullptr;
  python.clear_error();
  const long rank = NumberOrMinusOne(Reference(python.call_method(group, "rank", nullptr)).get());
  const long size = NumberOrMinusOne(Reference(python.call_method(group, "size", nullptr)).get());
  if (text == nullptr || rank < 0 || rank >= size || size > INT_MAX) return;
  const void* gloo_backend = GlooBackendOf(group);
  auto* members = static_cast<int*>(calloc(size, sizeof(int)));
  if (members != nullptr && ReadMembers(ranks, std::span(members, size))) {
    AddTorchGroup({.process_group = CppObjectOf(group),
                   .gloo_backend = gloo_backend,
                   .name = text,
                   .members = std::span(members, size),
                   .rank = static_cast<int>(rank)});
  }
  free(members);
}

template <typename Visit>
void ForEachListedGroup(PyObject* table, Visit&& visit) {
  PyObject* group = nullptr;
  PyObject* ranks = nullptr;
  for (ssize_t at = 0; python.next_dict_item(table, &at, &group, &ranks) != 0;) {
    if (const void* object = CppObjectOf(group)) visit(group, ranks, object);
  }
}

// A group whose gloo backend still lives may still be used, so it stays.
void RemoveDestroyedGroups(PyObject* table) {
  for (TorchGroup& known : AllTorchGroups()) {
    if (known.id == 0 || known.gloo_backend != nullptr) continue;
    bool is_listed = false;
    ForEachListedGroup(table, [&](PyObject* /*group*/, PyObject* /*ranks*/, const void* object) {
      is_listed = is_listed || object == known.process_group;
    });
    if (!is_listed) RemoveTorchGroup(known);
  }
}

}  // namespace

void AfterTorchGroupIsMade(PyObject* /*args*/, PyObject* /*result*/) {
  const KeepErrno keep_errno;
  if (!WrapC10d()) return;
  PyObject* module = python.dict_item(python.modules(), "torch.distributed.distributed_c10d");
  const Reference world(AttributeOrNull(module, "_world"));
  const Reference names(AttributeOrNull(world.get(), "pg_names"));
  const Reference ranks_of_groups(AttributeOrNull(world.get(), "pg_group_ranks"));
  if (!names || !ranks_of_groups) return;
  // A copy, since PyTorch lets go of the GIL in some of the calls below.
  const Reference table(python.call_method(ranks_of_groups.get(), "copy", nullptr));
  if (!table) return;
  RemoveDestroyedGroups(table.get());

  // A job may make thousands of groups, so those that are known are not read again. The newest
  // always is, since it may have the address of one that was destroyed.
  PyObject* newest = nullptr;
  ForEachListedGroup(table.get(), [&](PyObject* group, PyObject* /*ranks*/,
                                      const void* /*object*/) { newest = group; });
  ForEachListedGroup(table.get(), [&](PyObject* group, PyObject* ranks, const void* object) {
    if (group == newest || FindTorchGroup(object) == nullptr) ReadGroup(group, ranks, names.get());
  });
}

}  // namespace planetrace::agent
