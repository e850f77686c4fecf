// The Python face of the headers in this folder; megatron_lite/data/_native.pyi documents it.
// Long work runs with the GIL released.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "blend.h"
#include "dataset_builder.h"
#include "mapped_file.h"
#include "sample_index.h"
#include "shuffle.h"

namespace py = pybind11;
using namespace py::literals;

namespace {

const char* flat_bytes(const py::array& array) {
  if (array.ndim() != 1 || !(array.flags() & py::array::c_style)) throw py::type_error("expected a flat array");
  return static_cast<const char*>(array.data());
}

// Never converts: a converted copy would be freed while the view is still in use.
template <typename T>
Span<T> view(const py::array& array) {
  if (!py::isinstance<py::array_t<T>>(array)) throw py::type_error("an array has the wrong dtype");
  return {flat_bytes(array), array.size()};
}

// A SampleIndex together with the arrays that it points into, which keeps them alive.
class OwningSampleIndex {
 public:
  OwningSampleIndex(py::array tokens, py::array lengths, py::array byte_offsets, py::array order, int64_t seq_length)
      : tokens_(tokens), byte_offsets_(byte_offsets), order_(order), index_(build(lengths, seq_length)) {}

  int64_t size() const { return index_.size(); }

  py::array read(const std::vector<int64_t>& samples) const {
    py::array rows(tokens_.dtype(), {static_cast<int64_t>(samples.size()), index_.sample_tokens()});
    char* out = static_cast<char*>(rows.mutable_data());
    const int64_t row_bytes = index_.sample_tokens() * rows.itemsize();
    {
      py::gil_scoped_release release;
      for (size_t row = 0; row < samples.size(); ++row) index_.read(samples[row], out + row * row_bytes);
    }
    return rows;
  }

 private:
  SampleIndex build(const py::array& lengths, int64_t seq_length) const {
    if (tokens_.dtype().kind() != 'i' && tokens_.dtype().kind() != 'u') throw py::type_error("tokens are integers");
    const Span<char> bin{flat_bytes(tokens_), tokens_.nbytes()};
    const int64_t token_bytes = tokens_.itemsize();
    const auto length_view = view<int32_t>(lengths);
    const auto offset_view = view<int64_t>(byte_offsets_), order_view = view<int64_t>(order_);
    py::gil_scoped_release release;
    return {bin, token_bytes, length_view, offset_view, order_view, seq_length};
  }

  py::array tokens_, byte_offsets_, order_;
  SampleIndex index_;
};

py::array_t<int64_t> shuffled_range(int64_t start, int64_t stop, uint64_t seed) {
  py::array_t<int64_t> values(stop - start);
  int64_t* out = values.mutable_data();
  {
    py::gil_scoped_release release;
    fill_shuffled(out, stop - start, start, seed);
  }
  return values;
}

int64_t find_misplaced_document(const py::array& lengths, const py::array& byte_offsets, int64_t token_bytes) {
  const auto length_view = view<int32_t>(lengths);
  const auto offset_view = view<int64_t>(byte_offsets);
  py::gil_scoped_release release;
  return first_misplaced_document(length_view, offset_view, token_bytes);
}

// Lists and arrays of other types are converted on the way in, and live as long as the call.
using Numbers = py::array_t<int64_t, py::array::c_style | py::array::forcecast>;

void add_documents(DatasetBuilder& builder, const std::vector<Numbers>& documents, const Numbers& ending) {
  std::vector<Span<int64_t>> views;
  for (const Numbers& document : documents) views.push_back(view<int64_t>(document));
  const auto ending_view = view<int64_t>(ending);
  py::gil_scoped_release release;
  for (const auto& ids : views) {
    builder.add_tokens(ids);
    builder.add_tokens(ending_view);
    builder.add_length(ids.size + ending_view.size);
  }
}

void add_tokens(DatasetBuilder& builder, const Numbers& ids) {
  const auto id_view = view<int64_t>(ids);
  py::gil_scoped_release release;
  builder.add_tokens(id_view);
}

void add_lengths(DatasetBuilder& builder, const Numbers& lengths) {
  const auto length_view = view<int64_t>(lengths);
  py::gil_scoped_release release;
  for (int64_t at = 0; at < length_view.size; ++at) builder.add_length(length_view[at]);
}

void finish(DatasetBuilder& builder, const Numbers& boundaries) {
  const auto boundary_view = view<int64_t>(boundaries);
  py::gil_scoped_release release;
  builder.finish(boundary_view);
}

void raise_as_os_error(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
  }
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  using without_gil = py::call_guard<py::gil_scoped_release>;
  py::register_local_exception_translator(raise_as_os_error);

  module.def("shuffled_range", shuffled_range, "start"_a, "stop"_a, "seed"_a);
  module.def("permuted", permuted, "position"_a, "count"_a, "seed"_a);
  module.def("first_misplaced_document", find_misplaced_document, "lengths"_a, "byte_offsets"_a, "token_bytes"_a);

  py::class_<OwningSampleIndex>(module, "SampleIndex")
      .def(py::init<py::array, py::array, py::array, py::array, int64_t>(), "tokens"_a, "lengths"_a, "byte_offsets"_a,
           "order"_a, "seq_length"_a)
      .def("__len__", &OwningSampleIndex::size)
      .def("read", &OwningSampleIndex::read, "samples"_a);

  py::class_<HalvingBlend>(module, "HalvingBlend")
      .def(py::init<std::vector<int64_t>>(), "weights"_a)
      .def("locate", &HalvingBlend::locate, "position"_a)
      .def("counts", &HalvingBlend::counts, "length"_a);

  py::class_<GreedyBlend>(module, "GreedyBlend")
      .def(py::init<std::vector<double>>(), "shares"_a)
      .def("locate", &GreedyBlend::locate, "position"_a, without_gil());

  py::class_<MappedFile>(module, "MappedFile", py::buffer_protocol())
      .def(py::init<int, size_t>(), "descriptor"_a, "size"_a)
      .def_buffer([](const MappedFile& file) { return py::buffer_info(file.bytes(), py::ssize_t(file.size())); });

  py::class_<DatasetBuilder>(module, "DatasetBuilder")
      .def(py::init<int, int, bool, int64_t, int64_t, int64_t>(), "bin_descriptor"_a, "idx_descriptor"_a, "narrow"_a,
           "vocab_size"_a, "documents"_a, "tokens"_a)
      .def_property_readonly("documents", &DatasetBuilder::documents)
      .def_property_readonly("tokens", &DatasetBuilder::tokens)
      .def("add", add_documents, "documents"_a, "ending"_a = py::tuple())
      .def("add_tokens", add_tokens, "ids"_a)
      .def("add_lengths", add_lengths, "lengths"_a)
      .def("flush", &DatasetBuilder::flush, without_gil())
      .def("finish", finish, "boundaries"_a = py::tuple());
}
