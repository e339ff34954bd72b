// Rows rounded to bytes, and the integer dot step that multiplies them. A 32-bit word holds four coordinates.
#pragma once

#include "sampling.h"

#if HJ_BITS == 32 && (HJ_BYTES > 16 || defined(__ARM_FEATURE_DOTPROD))
#define HJ_SCREEN 1

namespace hj {
namespace {

// How rows are rounded for a dot step: to integers up to `largest`, stored plus `offset`.
struct Grid {
  int largest, offset;
  Real longest;  // A limit on the norm of what one 16-bit lane multiplies in a run, or infinity.
};

// Adds four products of bytes to each 32-bit lane, in one instruction: VNNI, or Arm's dot product.
struct FusedDot {
  static constexpr Size kRun = 1 << 20;
  static constexpr double kCycles = 0.5;
  static constexpr Grid kPoints{127, 0, kInfinity}, kNeurons{127, HJ_BYTES > 16 ? 128 : 0, kInfinity};

  // In assembly, so that one build serves processors with and without the instruction.
  static HJ_INLINE Ints step(Ints sum, Ints neuron, Ints points) {
#if HJ_BYTES == 64
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(neuron), "v"(points));
#elif HJ_BYTES == 32 && HJ_AVX_VNNI
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(neuron), "x"(points));
#elif HJ_BYTES == 16
    sum = vdotq_s32(sum, (int8x16_t)neuron, (int8x16_t)points);
#endif
    return sum;
  }

  static HJ_INLINE Ints negate(Ints sum) { return -sum; }
  static HJ_INLINE Ints widen(Ints sum) { return sum; }
};

#if HJ_BYTES > 16
// Without VNNI: adds two products to each 16-bit lane, and widens only after a run of steps. The lanes may
// wrap on the way, but by Cauchy-Schwarz a run's true sum is within 192 * 170 < 2^15, so it comes out exact.
// Rounding 64 coordinates adds at most 4 to either norm.
struct WrappingDot {
  typedef std::uint16_t Shorts __attribute__((vector_size(HJ_BYTES)));
  static constexpr Size kRun = 32;
  static constexpr double kCycles = HJ_BYTES == 64 ? 1 : 0.6;
  static constexpr Grid kPoints{127, 0, 188}, kNeurons{63, 64, 166};

  // In assembly, since compilers put off the additions and run out of registers.
  static HJ_INLINE Ints step(Ints sum, Ints neuron, Ints points) {
    Ints pairs;
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(neuron), "v"(points));
    return sum;
  }

  static HJ_INLINE Ints negate(Ints sum) { return (Ints)(-(Shorts)sum); }

  static HJ_INLINE Ints widen(Ints sum) {
#if HJ_BYTES == 64
    return (Ints)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(1));
#else
    return (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1));
#endif
  }
};
#endif

// Calls visit(Dot()) with the best dot step that this processor has.
template <class Visit>
bool with_dot(const Call& call, Visit visit) {
#if HJ_BYTES > 16
  if (!call.vnni) return visit(WrappingDot());
#endif
  return visit(FusedDot());
}

HJ_INLINE Vec sqrt(Vec a) {
#if HJ_BYTES > 16
  return HJ_X86(sqrt)(a);
#else
  return vsqrtq_f32(a);
#endif
}

// One row a lane: row = scale * (q + r), with q integer, |q| = length and |r| = error.
struct Rounded {
  Vec scale, length, error;
  bool safe;
};

// Rounds a vector of rows, given as 4 * steps coordinates a panel apart, and writes words a panel apart.
inline Rounded round_rows(const Real* rows, Size steps, Grid grid, Size run, Int* words) {
  Vec largest{}, longest{}, total{};
  for (Size first = 0; first < steps; first += run) {
    Vec squares[4] = {};
    for (Size step = first; step < least(steps, first + run); ++step) {
      Vec v[4];
      HJ_UNROLL for (int j = 0; j < 4; ++j) {
        v[j] = load(rows + (4 * step + j) * kPanel);
        squares[j] = mul_add(v[j], v[j], squares[j]);
      }
      largest = max(largest, max(max(abs(v[0]), abs(v[1])), max(abs(v[2]), abs(v[3]))));
    }
    const Vec low = squares[0] + squares[1], high = squares[2] + squares[3];
    longest = max(longest, max(low, high));
    total += low + high;
  }
  const Vec scale =
      max(max(largest / Real(grid.largest), sqrt(longest) / grid.longest), splat(1 / kSafeSize));
  const Vec inverse = 1 / scale, rounder = splat(kRounder + grid.offset);

  typedef std::uint32_t Words __attribute__((vector_size(HJ_BYTES)));
  Vec lengths[2] = {}, errors[2] = {};
  for (Size step = 0; step < steps; ++step) {
    Words word{};
    HJ_UNROLL for (int j = 0; j < 4; ++j) {
      const Vec exact = load(rows + (4 * step + j) * kPanel) * inverse, shifted = exact + rounder;
      const Vec q = shifted - rounder, r = exact - q;
      lengths[j % 2] = mul_add(q, q, lengths[j % 2]);
      errors[j % 2] = mul_add(r, r, errors[j % 2]);
      word |= ((Words)shifted & 255) << 8 * j;
    }
    store(words + step * kPanel, word);
  }
  return {scale, sqrt(lengths[0] + lengths[1]), sqrt(errors[0] + errors[1]),
          at_least(splat(kSafeSize * kSafeSize), total) == kAllLanes};
}

// Rounds up to a panel of contiguous rows. `scratch` holds 4 * steps rows of a panel.
inline bool round_panel(const Real* rows, Size count, Size dim, Grid grid, Size run, Real* scratch,
                        Int* words, Rounded (&rounded)[2]) {
  const Size steps = ceil_div(dim, 4);
  transpose(scratch, kPanel, rows, count, dim, kPanel);
  zero(scratch + dim * kPanel, (4 * steps - dim) * kPanel);
  for (int half = 0; half < 2; ++half)
    rounded[half] = round_rows(scratch + half * kLanes, steps, grid, run, words + half * kLanes);
  return rounded[0].safe && rounded[1].safe;
}

}  // namespace
}  // namespace hj

#endif
