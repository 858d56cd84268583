// The CPython that the job runs: its functions, found by name, and the few structures that calling
// them takes. tracer/stacks/python_layout.h has those that change between versions.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <cstring>

#include "tracer/agent/libraries.h"
#include "tracer/stacks/python_layout.h"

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
inline constexpr int kBufferWritable = 0x1;         // PyBUF_WRITABLE
inline constexpr int kMethodVarArgs = 0x1;          // METH_VARARGS
inline constexpr int kMethodKeywords = 0x2;         // METH_KEYWORDS
inline constexpr int kMethodNoArgs = 0x4;           // METH_NOARGS
inline constexpr int kMethodOneArg = 0x8;           // METH_O
inline constexpr int kMethodFastCall = 0x80;        // METH_FASTCALL
inline constexpr int kDescriptorDefinitionAt = 40;  // PyMethodDescrObject::d_method
inline constexpr int kBoundMethodFunctionAt = 16;   // PyMethodObject::im_func
inline constexpr int kModuleMethodsAt = 64;         // PyModuleDef::m_methods
inline constexpr int kTracebackNextAt = 16;         // PyTracebackObject::tb_next
inline constexpr int kTracebackFrameAt = 24;        // PyTracebackObject::tb_frame
inline constexpr int kDictSizeAt = 16;              // PyDictObject::ma_used

// interpreter.cc has the name that CPython gives each of these.
struct Interpreter : stacks::PythonRuntime {
  PyInittab** inittab;
  PyObject* none;
  PyObject** deprecation_warning;
  PyObject** base_exception;
  PyObject** system_exit;
  const void* code_type;
  const void* string_type;
  const void* function_type;
  const void* builtin_type;
  const void* builtin_method_type;
  const void* descriptor_type;
  const void* bound_method_type;
  const void* module_definition_type;
  const void* list_type;
  const void* int_type;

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
  void (*fetch_error)(PyObject**, PyObject**, PyObject**);
  void (*restore_error)(PyObject*, PyObject*, PyObject*);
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
  ssize_t (*length)(PyObject*);
  int (*is_subtype)(const void*, const void*);
  void (*handled_exception)(PyObject**, PyObject**, PyObject**);
  PyObject* (*exception_traceback)(PyObject*);
  PyObject* (*exception_cause)(PyObject*);
  PyObject* (*exception_context)(PyObject*);
  PyObject* (*frame_code)(PyObject*);
  void (*untrack)(void*);
  void (*write_unraisable)(PyObject*);
  void (*format_unraisable)(const char*, ...);  // Null before 3.13.
};

// Filled in once FindPython has returned kSupported; with kUnsupported, only `version` and `build`
// are.
extern Interpreter python;

using stacks::kSupportedPythons;
using stacks::PythonSupport;

// Looks for an interpreter among the libraries that are loaded, until it has found one. From one
// thread at a time.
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
