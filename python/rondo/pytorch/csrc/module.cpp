// What backend.py calls.
#include "backend.hpp"
#include "completer.hpp"

#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

namespace rondo::pytorch {

namespace {

namespace py = pybind11;

void translate(std::exception_ptr thrown) {
    try {
        std::rethrow_exception(std::move(thrown));
    } catch (const Error &error) {
        const auto class_for = py::module_::import("rondo.errors").attr("class_for");
        PyErr_SetString(class_for(static_cast<int>(error.status())).ptr(), error.what());
    }
}

void connect(Backend &backend, c10d::Store &store, std::string name, std::vector<int> members,
             bool is_whole_job) {
    const Group group{std::move(name), backend.getRank(), std::move(members), is_whole_job};
    backend.connect(store, group, backend.getBackendOptions()->timeout);
}

// None until the group uses a GPU.
std::optional<uintptr_t> current_stream(Backend &backend) {
    const std::shared_ptr<Device> device = backend.engine()->device_in_use();
    if (!device) {
        return std::nullopt;
    }
    return reinterpret_cast<uintptr_t>(device->current_stream().native_handle());
}

// Only for a group that has a current stream.
void mark_stream(Backend &backend, uintptr_t stream, const char *name) {
    backend.engine()->device_in_use()->communicator().mark_stream(
        reinterpret_cast<rondo_stream>(stream), name);
}

std::vector<WorkPtr> parts_of(c10d::Work &work) {
    const auto *joined = dynamic_cast<const JoinedWork *>(&work);
    return joined ? joined->parts() : std::vector<WorkPtr>();
}

// Converting arguments for the dispatcher takes longer than a small all-reduce.
py::cpp_function all_reduce_shortcut(py::object dispatch) {
    return py::cpp_function(
        [dispatch = std::move(dispatch)](const py::args &arguments, const py::kwargs &keywords) {
            if (!keywords.empty() || !all_reduce_past_dispatcher(arguments)) {
                return dispatch(*arguments, **keywords);
            }
            return py::object(py::none());
        });
}

} // namespace

PYBIND11_MODULE(_backend, module) {
    py::register_exception_translator(translate);
    py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
        .def(py::init([](int rank, int size, Milliseconds timeout) {
            return c10::make_intrusive<Backend>(rank, size, timeout);
        }))
        .def("connect", connect)
        .def("call_at_end", &Backend::call_at_end)
        .def("current_stream", current_stream)
        .def("mark_stream", mark_stream)
        .def_property_readonly("options", &Backend::getBackendOptions)
        .def("_set_default_timeout", &Backend::setTimeout)
        // PyTorch calls this on the ranks that a new group leaves out, which have nothing to do.
        .def("perform_nocolor_split", [](Backend &, const py::object &) {});
    module.def("all_reduce_shortcut", all_reduce_shortcut);
    module.def("parts_of", parts_of);
    module.def("stop_completer", completer::stop);
}

} // namespace rondo::pytorch
