// NCCL's types and reductions, with its rounding.
#pragma once
#include "nccl_messages.h"

namespace {

// The values that nccl.h gives them.
enum Op { kSum, kProduct, kMax, kMin, kAverage, kFirstCustomOp };

enum Type {
  kInt8,
  kUint8,
  kInt32,
  kUint32,
  kInt64,
  kUint64,
  kFloat16,
  kFloat32,
  kFloat64,
  kBfloat16,
  kFloat8,
  kOtherFloat8
};

constexpr size_t kSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

struct Bfloat16 {
  uint16_t bits;

  Bfloat16(float value) {
    auto wide = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }

  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

template <class Function>
void with_type(int type, Function function) {
  switch (type) {
    case kInt8:
      return function(int8_t());
    case kUint8:
      return function(uint8_t());
    case kInt32:
      return function(int32_t());
    case kUint32:
      return function(uint32_t());
    case kInt64:
      return function(int64_t());
    case kUint64:
      return function(uint64_t());
    case kFloat16:
      return function(_Float16());
    case kFloat32:
      return function(float());
    case kFloat64:
      return function(double());
    case kBfloat16:
      return function(Bfloat16(0));
    default:
      emu::fault("not emulated: a reduction of 8-bit floats");
  }
}

using Deliver = std::function<void(char* output, std::vector<string>& from_each)>;

// As in NCCL, a mean of floats scales before it adds, and every step rounds to the type.
string scaled(string data, Comm* comm, int type, int op) {
  if (op > kAverage || (op == kAverage && type >= kFloat16)) {
    with_type(type, [&]<class T>(T) {
      T factor = op == kAverage
                     ? T(1.0 / comm->size)
                     : *reinterpret_cast<const T*>(comm->factors[op - kFirstCustomOp].data());
      auto values = reinterpret_cast<T*>(data.data());
      for (size_t i = 0; i < data.size() / sizeof(T); ++i) values[i] = T(values[i] * factor);
    });
  }
  return data;
}

Deliver reduction(int type, int op) {
  return [=](char* output, std::vector<string>& from_each) {
    with_type(type, [&]<class T>(T) {
      for (size_t i = 0; i < from_each[0].size() / sizeof(T); ++i) {
        T total = reinterpret_cast<T*>(from_each[0].data())[i];
        for (size_t rank = 1; rank < from_each.size(); ++rank) {
          T next = reinterpret_cast<T*>(from_each[rank].data())[i];
          // fmax and fmin, which NCCL uses, drop a NaN
          if (op == kMax || op == kMin)
            total = total != total || (op == kMax ? next > total : next < total) ? next : total;
          else
            total = op == kProduct ? T(total * next) : T(total + next);
        }
        reinterpret_cast<T*>(output)[i] =
            op == kAverage && type < kFloat16 ? T(total / T(from_each.size())) : total;
      }
    });
  };
}

}  // namespace
