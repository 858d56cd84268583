#include "tracer/distributed/payload.h"

#include <span>

#include "tracer/torch/libtorch.h"

namespace planetrace::agent {
namespace {

struct ElementType {
  char name[16];
  uint8_t bytes;
};

// By c10::ScalarType, whose numbers are in saved models and so never change.
// clang-format off
constexpr ElementType kElementTypes[] = {
    {"uint8", 1}, {"int8", 1}, {"int16", 2}, {"int32", 4}, {"int64", 8},
    {"float16", 2}, {"float32", 4}, {"float64", 8},
    {"complex32", 4}, {"complex64", 8}, {"complex128", 16}, {"bool", 1},
    {"qint8", 1}, {"quint8", 1}, {"qint32", 4}, {"bfloat16", 2}, {"quint4x2", 1}, {"quint2x4", 1},
    {"bits1x8", 1}, {"bits2x4", 1}, {"bits4x2", 1}, {"bits8", 1}, {"bits16", 2},
    {"float8_e5m2", 1}, {"float8_e4m3fn", 1}, {"float8_e5m2fnuz", 1}, {"float8_e4m3fnuz", 1},
    {"uint16", 2}, {"uint32", 4}, {"uint64", 8}};
// clang-format on

// An at::Tensor is a pointer to its c10::TensorImpl.
using TensorHandle = const void*;

// A std::vector of libstdc++, which is the same in both string ABIs.
template <typename Item>
struct StdVector {
  std::span<const Item> items() const { return {begin, end}; }

  const Item* begin;
  const Item* end;
  const Item* end_of_storage;
};

const void* sparse_tensor_vtable;

class PayloadSum {
 public:
  void Add(std::span<const TensorHandle> tensors) {
    for (const TensorHandle tensor : tensors) {
      const auto number = FieldAt<uint16_t>(tensor, libtorch.dtype_at);
      const ElementType* type =
          number < std::size(kElementTypes) ? &kElementTypes[number] : nullptr;
      has_one_type_ = has_one_type_ && type != nullptr && (type_ == nullptr || type_ == type);
      type_ = type;
      // A sparse tensor counts the elements of its dense shape, which is not what it sends.
      has_size_ =
          has_size_ && type != nullptr && FieldAt<const void*>(tensor, 0) != sparse_tensor_vtable;
      // numel_ comes right before the type.
      const int numel_at = libtorch.dtype_at - static_cast<int>(sizeof(uint64_t));
      if (has_size_) bytes_ += FieldAt<uint64_t>(tensor, numel_at) * type->bytes;
    }
  }

  Payload Total() const {
    return {has_size_ ? std::optional(bytes_) : std::nullopt,
            has_one_type_ && type_ != nullptr ? type_->name : nullptr};
  }

 private:
  uint64_t bytes_ = 0;
  const ElementType* type_ = nullptr;
  bool has_size_ = true;
  bool has_one_type_ = true;
};

}  // namespace

bool PrepareToReadPayloads(void* library) {
  // An object points past the first two words of its vtable.
  if (void** vtable = nullptr; FindSymbol(library, "_ZTVN2at16SparseTensorImplE", vtable)) {
    sparse_tensor_vtable = vtable + 2;
  }
  FindTensorFields(library);
  return libtorch.rank_at != 0;
}

Payload ReadPayload(TensorArgument form, const void* argument) {
  using TensorList = StdVector<TensorHandle>;
  if (libtorch.rank_at == 0) return {};
  PayloadSum sum;
  switch (form) {
    case TensorArgument::kNone:
      return {};
    case TensorArgument::kTensor:
      sum.Add({static_cast<const TensorHandle*>(argument), 1});
      break;
    case TensorArgument::kList:
      sum.Add(static_cast<const TensorList*>(argument)->items());
      break;
    case TensorArgument::kListOfLists:
      for (const TensorList& list : static_cast<const StdVector<TensorList>*>(argument)->items()) {
        sum.Add(list.items());
      }
      break;
  }
  return sum.Total();
}

}  // namespace planetrace::agent
