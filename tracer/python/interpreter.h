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
// How every PyThreadState begins.
struct PyThreadLinks {
  PyThreadState* previous;
  PyThreadState* next;
  PyInterpreterState* interpreter;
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

// Offsets into the structures that change between minor versions. The comments give CPython's
// names.
struct PythonLayout {
  int minor;

  // In PyThreadState (cpython/pystate.h).
  int pthread;  // thread_id
  int c_frame;  // cframe, where that holds the top frame. Otherwise 0.
  // current_frame, in the C frame if there is one and else in the thread's state. 3.10: frame.
  int top_frame;

  // In _PyInterpreterFrame (internal/pycore_frame.h; from 3.14, pycore_interpframe_structs.h), or
  // in 3.10's PyFrameObject (cpython/frameobject.h).
  int caller;  // previous. 3.10: f_back.
  int code;    // f_code, or from 3.13 f_executable
  int owner;   // owner. 3.10 has none, and 0 here.
  int locals;  // localsplus. 3.10: f_localsplus.

  // In PyCodeObject (cpython/code.h).
  int file;        // co_filename
  int function;    // co_qualname. 3.10: co_name.
  int first_line;  // co_firstlineno

  // The characters of a compact string follow one of these (cpython/unicodeobject.h).
  int ascii_text;  // sizeof(PyASCIIObject)
  int wide_text;   // sizeof(PyCompactUnicodeObject)
};

// interpreter.cc has the name that CPython gives each of these.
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
  void (*untrack)(void*);
  void (*write_unraisable)(PyObject*);
  void (*format_unraisable)(const char*, ...);  // Null before 3.13.
};

// Filled in once FindPython has returned kSupported; with kUnsupported, only `version` is.
extern Interpreter python;

enum class PythonSupport { kAbsent, kUnsupported, kSupported };
inline constexpr char kSupportedPythons[] = "CPython 3.10 to 3.15, built with the GIL";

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
