// The CPython that the job runs: its functions, found by name, and where it keeps what they do not
// give out. Nothing else in the agent knows one version from another.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <cstring>

#include "tracer/agent/libraries.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

// These are as in every version's headers.
struct PyObject {
  ssize_t references;
  const void* type;
};
struct PyThreadState;
struct PyInterpreterState;
struct PyMethodDef {
  const char* name;
  void* function;
  int flags;
  const char* doc;
};
struct PyInittab {
  const char* name;
  PyObject* (*create)();
};
struct PyCFunctionObject {
  PyObject head;
  const PyMethodDef* definition;
  void* unused[3];
  PyObject* (*vectorcall)(PyObject*, PyObject* const*, size_t, PyObject*);
};
struct PyBuffer {
  void* data;
  PyObject* owner;
  ssize_t size;
  void* unused[7];
};
inline constexpr int kBufferWritable = 0x1;
inline constexpr int kMethodVarArgs = 0x1;
inline constexpr int kMethodKeywords = 0x2;
inline constexpr int kMethodNoArgs = 0x4;
inline constexpr int kMethodOneArg = 0x8;
inline constexpr int kMethodFastCall = 0x80;
inline constexpr int kDescriptorDefinitionAt = 40;
inline constexpr int kBoundMethodFunctionAt = 16;
inline constexpr int kModuleMethodsAt = 64;
inline constexpr int kNextThreadAt = 8;

// Offsets into structures that change between minor versions. 0 stands for "has none" where noted.
struct PythonLayout {
  int minor;
  // PyThreadState. Without a C frame (0), `top_frame` is in the thread's state itself.
  int pthread, c_frame, top_frame;
  // The interpreter's frame. With an owner (else 0), some frames are only its bookkeeping.
  int caller, code, owner;
  // PyCodeObject.
  int file, function, first_line;
  // Where the characters of a compact string begin.
  int ascii_text, wide_text;
};

struct Interpreter {
  PythonLayout layout;
  char version[48];

  PyInittab** inittab;
  PyObject* none;
  PyObject** deprecation_warning;
  const void* code_type;
  const void* string_type;
  const void* function_type;
  const void* builtin_type;
  const void* builtin_method_type;
  const void* descriptor_type;
  const void* bound_method_type;
  const void* module_definition_type;
  const void* list_type;

  int (*is_initialized)();
  int (*ensure_gil)();
  void (*release_gil)(int);
  PyThreadState* (*save_thread)();
  void (*restore_thread)(PyThreadState*);
  PyThreadState* (*current_thread)();
  PyInterpreterState* (*main_interpreter)();
  PyThreadState* (*newest_thread)(PyInterpreterState*);
  PyThreadState* (*new_thread)(PyInterpreterState*);
  PyObject* (*thread_dict)();

  void (*incref)(PyObject*);
  void (*decref)(PyObject*);  // Takes null.
  void (*clear_error)();
  PyObject* (*import_module)(const char*);
  PyObject* (*modules)();
  PyObject* (*sys_attribute)(const char*);
  PyObject* (*attribute)(PyObject*, const char*);
  int (*set_attribute)(PyObject*, const char*, PyObject*);
  PyObject* (*call)(PyObject*, PyObject*, PyObject*);
  PyObject* (*call_method)(PyObject*, const char*, const char*, ...);
  PyObject* (*build_value)(const char*, ...);
  PyObject* (*new_builtin)(PyMethodDef*, PyObject*, PyObject*, void*);
  PyObject* (*new_method)(PyObject*);
  PyObject* (*new_capsule)(void*, const char*, void (*)(PyObject*));
  int (*get_buffer)(PyObject*, PyBuffer*, int);
  void (*release_buffer)(PyBuffer*);
  PyObject* (*tuple_item)(PyObject*, ssize_t);
  int (*set_dict_item)(PyObject*, const char*, PyObject*);
  PyObject* (*dict_item)(PyObject*, const char*);
  int (*delete_dict_item)(PyObject*, const char*);
  int (*next_dict_item)(PyObject*, ssize_t*, PyObject**, PyObject**);
  ssize_t (*list_size)(PyObject*);
  PyObject* (*list_item)(PyObject*, ssize_t);
  int (*insert_in_list)(PyObject*, ssize_t, PyObject*);
  int (*set_list_slice)(PyObject*, ssize_t, ssize_t, PyObject*);
  long (*as_long)(PyObject*);
  const char* (*as_utf8)(PyObject*);
};

// Filled in once FindPython has returned kSupported; with kUnsupported, only `version` is.
extern Interpreter python;

enum class PythonSupport { kAbsent, kUnsupported, kSupported };
inline constexpr char kSupportedPythons[] = "CPython 3.10 to 3.15, built with the GIL";

// From one thread at a time.
PythonSupport FindPython();
// What it last returned.
PythonSupport KnownPythonSupport();

// Owns a new reference, or the null of a call that failed, whose exception it clears.
class Reference {
 public:
  explicit Reference(PyObject* object) : object_(object) {
    if (object_ == nullptr) python.clear_error();
  }
  Reference(const Reference&) = delete;
  Reference& operator=(const Reference&) = delete;
  ~Reference() { python.decref(object_); }

  explicit operator bool() const { return object_ != nullptr; }
  PyObject* get() const { return object_; }

 private:
  PyObject* object_;
};

}  // namespace planetrace::agent

#pragma GCC visibility pop
