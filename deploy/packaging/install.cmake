# What `cmake --install` and CPack lay out. The folders are always bin and lib, since that is where
# the programs look for each other and for the agent.
set(docs share/doc/planetrace)
install(FILES LICENSE DESTINATION ${docs} RENAME copyright)

if(PLANETRACE_CLIENT)
  install(TARGETS planetrace DESTINATION bin)
endif()
if(PLANETRACE_DAEMON)
  install(TARGETS planetraced DESTINATION bin)
endif()

if(PLANETRACE_AGENT)
  include(CMakePackageConfigHelpers)
  install(TARGETS agent EXPORT planetrace LIBRARY DESTINATION lib)
  install(DIRECTORY tracer/include/ DESTINATION include)
  install(EXPORT planetrace NAMESPACE planetrace:: FILE planetrace-config.cmake
          DESTINATION lib/cmake/planetrace)
  write_basic_package_version_file(planetrace-config-version.cmake COMPATIBILITY SameMinorVersion)
  install(FILES ${PROJECT_BINARY_DIR}/planetrace-config-version.cmake
          DESTINATION lib/cmake/planetrace)
endif()

# The licences of the libraries inside the programs, as Debian ships them.
if(PLANETRACE_CLIENT OR PLANETRACE_DAEMON)
  file(STRINGS deploy/packages/build.txt libraries REGEX "^(lib|rapidjson|zlib)")
  foreach(library ${libraries})
    file(REAL_PATH /usr/share/doc/${library}/copyright licence)
    install(FILES ${licence} DESTINATION ${docs}/third-party RENAME ${library} OPTIONAL)
  endforeach()
endif()

# The daemon has elfutils inside. Debian's notice only points to the texts of its licence.
if(PLANETRACE_DAEMON AND PLANETRACE_STATIC)
  configure_file(deploy/packaging/RELINKING.in RELINKING @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/RELINKING /usr/share/common-licenses/LGPL-3
                /usr/share/common-licenses/GPL-3 DESTINATION ${docs}/third-party)
endif()

# A wheel can put nothing where systemd or a shell would look.
if(SKBUILD)
  install(PROGRAMS deploy/packaging/launcher.py DESTINATION ${SKBUILD_SCRIPTS_DIR}
          RENAME planetrace)
  if(PLANETRACE_DAEMON)
    install(PROGRAMS deploy/packaging/launcher.py DESTINATION ${SKBUILD_SCRIPTS_DIR}
            RENAME planetraced)
  endif()
  return()
endif()

install(DIRECTORY tracer/python/package/planetrace DESTINATION lib/python3/dist-packages
        OPTIONAL PATTERN __pycache__ EXCLUDE)
install(DIRECTORY docs/ DESTINATION ${docs} PATTERN __pycache__ EXCLUDE PATTERN launch EXCLUDE)
install(PROGRAMS docs/examples/launch DESTINATION ${docs}/examples)
if(PLANETRACE_DAEMON)
  install(FILES deploy/systemd/planetraced.service DESTINATION lib/systemd/system)
  install(FILES deploy/systemd/read-processes.conf DESTINATION ${docs}/examples)
  install(PROGRAMS deploy/slurm/train.sbatch DESTINATION ${docs}/examples)
endif()

function(install_completion shell folder name)
  set(script ${PROJECT_BINARY_DIR}/completion.${shell})
  install(CODE "execute_process(COMMAND \"$<TARGET_FILE:planetrace>\" completion ${shell}
                OUTPUT_FILE \"${script}\" COMMAND_ERROR_IS_FATAL ANY)")
  install(FILES ${script} DESTINATION share/${folder} RENAME ${name})
endfunction()
if(PLANETRACE_CLIENT AND NOT CMAKE_CROSSCOMPILING)
  install_completion(bash bash-completion/completions planetrace)
  install_completion(fish fish/vendor_completions.d planetrace.fish)
  # zsh looks in the first under /usr/local, and Debian's in the second under /usr.
  install_completion(zsh zsh/site-functions _planetrace)
  install_completion(zsh zsh/vendor-completions _planetrace)
endif()

set(CPACK_GENERATOR TGZ)
if(LINUX)
  list(APPEND CPACK_GENERATOR DEB)
endif()
string(TOLOWER planetrace-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR}
       CPACK_PACKAGE_FILE_NAME)
set(CPACK_PACKAGE_CONTACT "The planetrace authors")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Distributed GPU profiler")
set(CPACK_PACKAGE_DESCRIPTION
    "Captures the same seconds on every host of a running GPU job, on one clock.")
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
  set(CPACK_DEBIAN_PACKAGE_ARCHITECTURE arm64)
endif()
if(PLANETRACE_STATIC)
  set(CPACK_PLANETRACE_BUILD ${PROJECT_BINARY_DIR})
  set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_LIST_DIR}/deb_depends.cmake)
else()
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
endif()
include(CPack)
