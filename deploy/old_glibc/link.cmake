# Makes the agent and the programs run on glibc 2.28, though they and the libraries inside them are
# compiled against a later one. Only the link changes. A symbol is too new in one of two ways:
#
# - glibc 2.32 to 2.34 moved it into libc under a new version, and kept the old version. Linking
#   against empty libraries with the old names and versions gives the reference that a build on 2.28
#   would have. Those libraries are never installed or loaded.
# - glibc 2.28 lacks it. The C files in this folder define it, hidden from other libraries.
if(PLANETRACE_SANITIZE OR NOT LINUX OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|aarch64)$")
  return()
endif()

# Each further argument is "VERSION FUNCTION...", with the version that x86-64 has.
function(add_old_library name soname)
  set(source "")
  set(versions "")
  foreach(group ${ARGN})
    separate_arguments(group)
    list(POP_FRONT group version)
    foreach(function ${group})
      string(APPEND source "void ${function}(void) {}\n")
    endforeach()
    if(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
      set(version 2.17)
    endif()
    list(APPEND versions ${version})
    list(APPEND functions_of_${version} ${group})
  endforeach()
  list(REMOVE_DUPLICATES versions)
  set(script "")
  foreach(version ${versions})
    string(APPEND script "GLIBC_${version} { ${functions_of_${version}}; };\n")
  endforeach()

  set(stem ${PROJECT_BINARY_DIR}/generated/old_glibc/${name})
  file(CONFIGURE OUTPUT ${stem}.c CONTENT "${source}")
  file(CONFIGURE OUTPUT ${stem}.map CONTENT "${script}")
  add_library(old_${name} SHARED ${stem}.c)
  set_target_properties(old_${name} PROPERTIES NO_SONAME ON UNITY_BUILD OFF
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/generated/old_glibc LINK_DEPENDS ${stem}.map)
  target_link_options(old_${name} PRIVATE LINKER:-soname,${soname},--version-script=${stem}.map)
endfunction()

add_old_library(dl libdl.so.2
  "2.2.5 dladdr dlclose dlerror dlopen dlsym dlvsym"
  "2.3.3 dladdr1 dlinfo")
add_old_library(pthread libpthread.so.0
  "2.2.5 __pthread_key_create pthread_attr_setstacksize pthread_create"
  "2.2.5 pthread_detach pthread_getcpuclockid pthread_getspecific pthread_join"
  "2.2.5 pthread_key_create pthread_key_delete pthread_kill pthread_mutex_trylock"
  "2.2.5 pthread_mutexattr_destroy pthread_mutexattr_init pthread_mutexattr_settype pthread_once"
  "2.2.5 pthread_rwlock_destroy pthread_rwlock_init pthread_rwlock_rdlock pthread_rwlock_tryrdlock"
  "2.2.5 pthread_rwlock_trywrlock pthread_rwlock_unlock pthread_rwlock_wrlock pthread_setspecific"
  "2.2.5 pthread_sigmask"
  "2.12 pthread_getname_np pthread_setname_np")

# The further arguments are C files of this folder.
function(link_to_old_glibc target)
  list(TRANSFORM ARGN PREPEND ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/ OUTPUT_VARIABLE sources)
  add_library(${target}_old_glibc OBJECT ${sources})
  set_target_properties(${target}_old_glibc PROPERTIES
    POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden UNITY_BUILD OFF)
  target_compile_definitions(${target}_old_glibc PRIVATE _GNU_SOURCE)
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:${target}_old_glibc>)
  # By file, or the installed package would have to export them. The linker must keep them though
  # nothing needs them yet, since the C++ runtime comes later.
  target_link_libraries(${target} PRIVATE -Wl,--push-state,--no-as-needed
    $<TARGET_FILE:old_dl> $<TARGET_FILE:old_pthread> -Wl,--pop-state)
  add_dependencies(${target} old_dl old_pthread)
  set_target_properties(${target} PROPERTIES SKIP_BUILD_RPATH ON)
endfunction()

if(TARGET agent)
  link_to_old_glibc(agent stat.c)
endif()
foreach(program planetrace planetraced)
  if(TARGET ${program} AND PLANETRACE_STATIC)
    link_to_old_glibc(${program} new_functions.c old_versions.c stat.c)
  endif()
endforeach()
