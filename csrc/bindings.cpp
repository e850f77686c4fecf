// The Python face of the headers in this folder; megatron_lite/data/_native.pyi documents it.
// Long work runs with the GIL released.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "blend.h"
#include "block_shuffle.h"
#include "dataset_builder.h"
#include "mapped_file.h"
#include "sample_index.h"
#include "shuffle.h"
#include "shuffle_table.h"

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

void write_table(const TableFormat& format, const std::vector<int64_t>& parts, Draws& draws,
                 const std::optional<py::array>& lengths, int block_bits, int scratch, const py::function& write) {
  std::optional<Span<int32_t>> length_view;
  if (lengths) length_view = view<int32_t>(*lengths);
  const int64_t period = length_view ? length_view->size : format.count;
  py::gil_scoped_release release;
  TableWriter writer(format, length_view, [&write](const std::string& bytes) {
    py::gil_scoped_acquire acquire;
    write(py::bytes(bytes));
  });
  int64_t first = 0;
  for (const int64_t count : parts) {
    if (count > format.count - first || (count && !period)) throw std::invalid_argument("a part is too long");
    BlockShuffle(count, block_bits, scratch).run(draws, [&](const std::vector<int64_t>& values) {
      for (const int64_t value : values) writer.add((first + value) % period);
    });
    first += count;
  }
  writer.finish();
}

std::vector<int64_t> read_items(const TableFormat& format, const py::array& table, std::vector<int64_t> places) {
  const TableReader reader(format, {flat_bytes(table), table.nbytes()});
  py::gil_scoped_release release;
  for (int64_t& place : places) place = reader.item(place);
  return places;
}

py::array read_tokens(const TableFormat& format, const py::array& table, const py::array& tokens,
                      const py::array& lengths, const py::array& byte_offsets, const std::vector<int64_t>& starts,
                      int64_t count) {
  if (tokens.dtype().kind() != 'i' && tokens.dtype().kind() != 'u') throw py::type_error("tokens are integers");
  if (count < 1 || count > INT32_MAX) throw std::invalid_argument("the sequence length is out of range");
  const DocumentStream stream({flat_bytes(tokens), tokens.nbytes()}, tokens.itemsize(), view<int32_t>(lengths),
                              view<int64_t>(byte_offsets), {format, {flat_bytes(table), table.nbytes()}});
  py::array rows(tokens.dtype(), {static_cast<int64_t>(starts.size()), count});
  char* out = static_cast<char*>(rows.mutable_data());
  const int64_t row_bytes = count * rows.itemsize();
  {
    py::gil_scoped_release release;
    for (size_t row = 0; row < starts.size(); ++row) stream.read(starts[row], count, out + row * row_bytes);
  }
  return rows;
}

std::vector<std::array<int64_t, 3>> find_documents(const TableFormat& format, const py::array& table,
                                                   const py::array& lengths, int64_t start, int64_t count) {
  std::vector<std::array<int64_t, 3>> found;
  const TableReader order(format, {flat_bytes(table), table.nbytes()});
  visit_documents(order, view<int32_t>(lengths), start, count, [&](int64_t document, int64_t skipped, int64_t taken) {
    found.push_back({document, skipped, taken});
  });
  return found;
}

py::array_t<int64_t> shuffled_range(int64_t start, int64_t stop, uint64_t seed) {
  py::array_t<int64_t> values(stop - start);
  int64_t* out = values.mutable_data();
  {
    py::gil_scoped_release release;
    std::iota(out, out + (stop - start), start);
    Draws draws = split_mix_draws(seed);
    shuffle(out, stop - start, draws);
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

  py::register_local_exception<DamagedIndex>(module, "DamagedIndex");

  py::class_<Draws>(module, "Draws")
      .def_static("split_mix", split_mix_draws, "seed"_a)
      .def_static("numpy", numpy_draws, "seed"_a);

  py::class_<TableFormat>(module, "ShuffleTable")
      .def(py::init<int64_t, int64_t, uint64_t>(), "count"_a, "item_bytes"_a, "salt"_a)
      .def_property_readonly("nbytes", &TableFormat::bytes)
      .def("write", write_table, "parts"_a, "draws"_a, "lengths"_a, "block_bits"_a, "scratch"_a, "write"_a)
      .def("items", read_items, "content"_a, "places"_a)
      .def("documents", find_documents, "content"_a, "lengths"_a, "start"_a, "count"_a)
      .def("tokens", read_tokens, "content"_a, "tokens"_a, "lengths"_a, "byte_offsets"_a, "starts"_a, "count"_a);

  py::class_<HalvingBlend>(module, "HalvingBlend")
      .def(py::init<std::vector<int64_t>>(), "weights"_a)
      .def("locate", &HalvingBlend::locate, "position"_a)
      .def("counts", &HalvingBlend::counts, "length"_a);

  py::class_<GreedyBlend>(module, "GreedyBlend")
      .def(py::init<std::vector<double>>(), "shares"_a)
      .def("locate", &GreedyBlend::locate, "position"_a, without_gil())
      .def("counts", &GreedyBlend::counts, "length"_a, without_gil());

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
