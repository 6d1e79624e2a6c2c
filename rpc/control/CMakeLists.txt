# gRPC would leave this in the cache, and the next configuration would rebuild everything with -pthread.
set(THREADS_HAVE_PTHREAD_ARG FALSE)
find_package(Protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)

volley_library(volley_control)
target_link_libraries(volley_control PUBLIC volley_rpc PRIVATE gRPC::grpc++ protobuf::libprotobuf OpenSSL::Crypto)
# gRPC's headers are slow to optimise, and its libraries do the work. They link only to code compiled with NDEBUG.
target_compile_options(volley_control PRIVATE -O0 -U_FORTIFY_SOURCE)
target_compile_definitions(volley_control PRIVATE NDEBUG)
if(VOLLEY_SANITIZERS)
  # Abseil's and protobuf's headers would lay their types out otherwise than their libraries do.
  target_compile_options(volley_control PUBLIC -U__SANITIZE_THREAD__ -U__SANITIZE_ADDRESS__)
endif()

set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(GLOB protos CONFIGURE_DEPENDS v1/*.proto)
set(outputs "")
foreach(proto ${protos})
  cmake_path(GET proto STEM name)
  set(stem rpc/control/v1/${name})
  foreach(ending pb.h pb.cc grpc.pb.h grpc.pb.cc)
    list(APPEND outputs ${generated}/${stem}.${ending})
  endforeach()
  # Messages and service share a translation unit, so that their headers are read once.
  file(CONFIGURE OUTPUT ${generated}/${name}.cc CONTENT "#include <${stem}.pb.cc>\n#include <${stem}.grpc.pb.cc>\n")
  target_sources(volley_control PRIVATE ${generated}/${name}.cc)
endforeach()
add_custom_command(OUTPUT ${outputs} DEPENDS ${protos} VERBATIM
                   COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR} --cpp_out=${generated} --grpc_out=${generated}
                           --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> ${protos})
add_custom_target(volley_protos DEPENDS ${outputs})
add_dependencies(volley_control volley_protos)
target_include_directories(volley_control SYSTEM PRIVATE ${generated})
