// The vector type that every kernel is written over, and all that differs between instruction sets.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "call.h"

#if HJ_BITS == 32
#define HJ_TYPED(name) name##_ps
#define HJ_COMPARE _mm512_cmp_ps_mask
#else
#define HJ_TYPED(name) name##_pd
#define HJ_COMPARE _mm512_cmp_pd_mask
#endif

#if defined(__AVX512F__)
#define HJ_BYTES 64
#define HJ_X86(name) HJ_TYPED(_mm512_##name)
#elif defined(__AVX2__)
#define HJ_BYTES 32
#define HJ_X86(name) HJ_TYPED(_mm256_##name)
#elif defined(__SSE2__)
#define HJ_BYTES 16
#define HJ_X86(name) HJ_TYPED(_mm_##name)
#else
#define HJ_BYTES 16
#endif

#if defined(HJ_X86)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define HJ_INLINE inline __attribute__((always_inline))
#define HJ_UNROLL _Pragma("GCC unroll 16")

namespace hj {
namespace {

using Real = std::conditional_t<HJ_BITS == 32, float, double>;
using Int = std::conditional_t<HJ_BITS == 32, std::int32_t, std::int64_t>;
using Limits = std::numeric_limits<Real>;
typedef Real Vec __attribute__((vector_size(HJ_BYTES)));
typedef Int Ints __attribute__((vector_size(HJ_BYTES)));

constexpr int kLanes = HJ_BYTES / sizeof(Real);
constexpr Real kInfinity = Limits::infinity();
#if HJ_BYTES == 64 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

constexpr Size least(Size a, Size b) { return a < b ? a : b; }
constexpr Size most(Size a, Size b) { return a < b ? b : a; }
constexpr Size ceil_div(Size a, Size b) { return (a + b - 1) / b; }
constexpr Size round_up(Size a, Size b) { return ceil_div(a, b) * b; }

template <class V = Vec>
HJ_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
HJ_INLINE void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

// Stops the compiler from loading v again for each use, which would make loads the bottleneck.
HJ_INLINE Vec held(Vec v) {
#if HJ_BYTES == 32
  asm("" : "+x"(v));
#elif HJ_BYTES == 64
  asm("" : "+v"(v));
#endif
  return v;
}

HJ_INLINE Vec splat(Real a) { return a - Vec{}; }

HJ_INLINE Ints lane_numbers() {
  static constexpr Int numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

template <class Lane, int... L>
HJ_INLINE Vec gather(Lane lane, std::integer_sequence<int, L...>) {
  return Vec{lane(L)...};
}

// The vector of lane(0), lane(1), ...
template <class Lane>
HJ_INLINE Vec gather(Lane lane) {
  return gather(lane, std::make_integer_sequence<int, kLanes>());
}

// The first 0 <= count <= kLanes entries, then zeros. It reads no further.
HJ_INLINE Vec load_first(const Real* from, Size count) {
#if HJ_BYTES == 64
  return HJ_X86(maskz_loadu)((1u << count) - 1, from);
#elif HJ_BYTES == 32
  return HJ_X86(maskload)(from, (__m256i)(lane_numbers() < Int(count)));
#else
  Vec v{};
  HJ_UNROLL for (int l = 0; l < kLanes; ++l) v[l] = l < count ? from[l] : 0;
  return v;
#endif
}

HJ_INLINE Vec keep_first(Vec v, Size count, Real rest) {
  return lane_numbers() < Int(least(count, kLanes)) ? v : splat(rest);
}

// a * b + c. The compiler is told to fuse nothing itself, so a score rounds alike wherever it is computed.
HJ_INLINE Vec mul_add(Vec a, Vec b, Vec c) {
#if HJ_BYTES > 16
  return HJ_X86(fmadd)(a, b, c);
#elif defined(__aarch64__) && HJ_BITS == 32
  return vfmaq_f32(c, a, b);
#elif defined(__aarch64__)
  return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
}

// a * b - c, which rounds as mul_add(a, b, -c) does.
HJ_INLINE Vec mul_sub(Vec a, Vec b, Vec c) {
#if HJ_BYTES > 16
  return HJ_X86(fmsub)(a, b, c);
#else
  return mul_add(a, b, -c);
#endif
}

// Both return b where either is NaN.
#if defined(HJ_X86)
HJ_INLINE Vec max(Vec a, Vec b) { return HJ_X86(max)(a, b); }
HJ_INLINE Vec min(Vec a, Vec b) { return HJ_X86(min)(a, b); }
#else
HJ_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
HJ_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
#endif

HJ_INLINE Vec abs(Vec a) { return (Vec)((Ints)a & std::numeric_limits<Int>::max()); }

// Marks, which start at zero, become NaN in the lanes where a or b is.
HJ_INLINE Vec mark_nan(Vec marks, Vec a, Vec b) {
#if HJ_BYTES == 64
  return HJ_X86(mask_mov)(marks, HJ_COMPARE(a, b, _CMP_UNORD_Q), splat(Limits::quiet_NaN()));
#elif HJ_BYTES == 32
  return (Vec)((Ints)marks | (Ints)HJ_X86(cmp)(a, b, _CMP_UNORD_Q));
#else
  return (Vec)((Ints)marks | (a != a) | (b != b));
#endif
}

// Bit l is set where a[l] >= b[l].
HJ_INLINE unsigned at_least(Vec a, Vec b) {
#if HJ_BYTES == 64
  return HJ_COMPARE(a, b, _CMP_GE_OQ);
#elif defined(HJ_X86)
  return HJ_X86(movemask)((Vec)(a >= b));
#else
  unsigned bits = 0;
  HJ_UNROLL for (int l = 0; l < kLanes; ++l) bits |= unsigned(a[l] >= b[l]) << l;
  return bits;
#endif
}

// The position of the first entry that is at least `value`. There must be one.
HJ_INLINE Size first_at_least(const Real* data, Real value) {
  for (Size i = 0;; i += kLanes)
    if (const unsigned hits = at_least(load(data + i), splat(value))) return i + __builtin_ctz(hits);
}

constexpr unsigned kAllLanes = (1u << kLanes) - 1;
HJ_INLINE unsigned first_lanes(Size count) { return (1u << least(count, kLanes)) - 1; }

// For each set of lanes, the 32-bit words that it holds, in order.
struct Compressions {
  alignas(HJ_BYTES) std::int32_t words[HJ_BYTES == 32 ? 1 << kLanes : 1][8] = {};
  constexpr Compressions() {
    for (int bits = 0; HJ_BYTES == 32 && bits < 1 << kLanes; ++bits)
      for (int word = 0, kept = 0; word < 8; ++word)
        if (bits >> (word * kLanes / 8) & 1) words[bits][kept++] = word;
  }
};

// Stores the lanes in `bits` side by side. It may write a whole vector.
HJ_INLINE void compress(void* to, Vec v, unsigned bits) {
#if HJ_BYTES == 64
  store(to, HJ_X86(maskz_compress)(bits, v));
#elif HJ_BYTES == 32
  static constexpr Compressions table;
  store(to, _mm256_permutevar8x32_ps((__m256)v, load<__m256i>(table.words[bits])));
#else
  Int* next = static_cast<Int*>(to);
  HJ_UNROLL for (int l = 0; l < kLanes; ++l) {
    store(next, ((Ints)v)[l]);
    next += bits >> l & 1;
  }
#endif
}

// Lane l of the result is lane Pick::lane(l) of a followed by b.
template <class Pick, class V, int... L>
HJ_INLINE V shuffle(V a, V b, std::integer_sequence<int, L...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::lane(L)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pick::lane(L)...});
#endif
}

template <class Pick, class V>
HJ_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, sizeof(V) / sizeof(Real)>());
}

template <int Step>
struct Swap {
  static constexpr int lane(int l) { return l ^ Step; }
};

template <int Step>
struct Blend {
  static constexpr int lane(int l) { return l & Step ? kLanes + l : l; }
};

// Adds lanes that are Step apart: a's sums land in the lanes without that bit, and b's in those with it.
template <int Step>
HJ_INLINE Vec fold(Vec a, Vec b) {
  const Vec crossed = shuffle<Blend<Step>>(b, a);
  return shuffle<Blend<Step>>(a, b) + shuffle<Swap<Step>>(crossed, crossed);
}

// Folds Count vectors into one. From Step 1 and kLanes vectors, lane l is the sum of v[l]; every lane adds in
// the same order.
template <int Count, int Step = 1>
HJ_INLINE Vec fold_all(const Vec* v) {
  if constexpr (Count == 1) {
    return v[0];
  } else {
    return fold<Step * Count / 2>(fold_all<Count / 2, Step>(v), fold_all<Count / 2, Step>(v + Count / 2));
  }
}

template <int Step = kLanes / 2, class Op>
HJ_INLINE Real across(Vec v, Op op) {
  if constexpr (Step == 0) {
    return v[0];
  } else {
    return across<Step / 2>(op(v, shuffle<Swap<Step>>(v, v)), op);
  }
}

HJ_INLINE Real sum_of(Vec v) {
  return across(v, [](Vec a, Vec b) { return a + b; });
}
HJ_INLINE Real max_of(Vec v) {
  return across(v, [](Vec a, Vec b) { return max(a, b); });
}
HJ_INLINE Real min_of(Vec v) { return -max_of(-v); }

}  // namespace
}  // namespace hj
