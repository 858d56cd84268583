# Puts the report's page, and the charting library that it uses, into a header.
find_file(D3_SCRIPT d3.min.js PATHS /usr/share/javascript/d3 REQUIRED DOC "D3 version 3")
set(page ${CMAKE_CURRENT_LIST_DIR})
set(own_scripts common.js charts.js flame.js tables.js step_parts.js timeline.js waits.js
                comparison.js findings.js main.js)
list(TRANSFORM own_scripts PREPEND ${page}/)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${D3_SCRIPT} ${own_scripts}
                                       ${page}/page.html ${page}/page.css)

file(READ ${D3_SCRIPT} LIBRARY)
file(READ ${page}/page.css STYLE)
set(SCRIPT "")
foreach(file ${own_scripts})
  file(READ ${file} text)
  string(APPEND SCRIPT "${text}")
endforeach()
set(DATA ")page\";\ninline constexpr char kPageAfterData[] = R\"page(")
file(READ ${page}/page.html PAGE)
string(CONFIGURE "${PAGE}" PAGE @ONLY)
file(CONFIGURE OUTPUT page/generated_report_page.h @ONLY CONTENT
     "#pragma once\ninline constexpr char kPageBeforeData[] = R\"page(@PAGE@)page\";\n")
target_include_directories(client_report SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/page)
