// The main loop of gfx942 and gfx950.
//
// A workgroup has a CU to itself and keeps one tile of the cache in LDS, with later ones in flight. Both
// products are transposed, so that the query rows lie on the second operand and 16 heads fill an instruction.
// The probabilities cross from the first to the second through LDS:
//
//   scorer         logits[tokens, rows] = tile q^T         a wave has some of the rows and tokens
//   output_strip   out^T[columns, rows] += tile^T weights  a wave has some of the columns
//
// mainloop_unified.hpp and mainloop_specialized.hpp have the two ways of giving these roles to the waves.
#pragma once

#include <array>

#include "mla/mainloop/cdna/mainloop_specialized.hpp"
#include "mla/mainloop/cdna/mainloop_unified.hpp"
#include "mla/mainloop/mainloop.hpp"

namespace mla::detail {
namespace cdna {

template <target Target>
concept chip = Target == target::gfx942 || Target == target::gfx950;

/// For a value that is the same in all lanes.
template <class T>
MLA_DEVICE T in_scalar_registers(const T& value) {
  auto all = detail::bit_cast<std::array<int, sizeof(T) / sizeof(int)>>(value);
  MLA_UNROLL
  for (int& word : all) word = arch::uniform(word);
  return detail::bit_cast<T>(all);
}

template <class Config, target Target, int Rows, int Waves>
struct loop {
  using layout = typename choose_layout<Config, Target, Rows, Waves>::type;
  using storage = typename layout::storage;

  static constexpr tile shape = layout::shape;
  static constexpr int threads = layout::threads;
  static constexpr int workgroups_per_cu = 1;
  using small = loop<Config, Target, small_tile_rows, shape.waves>;

  /// Estimates, not measurements. A token takes as long as its bytes do to arrive, or in a tile of many rows
  /// as its products do. A piece costs three round trips to memory, about as long as a CU needs to read 72
  /// KiB, and a partial is written once and read once.
  static constexpr int token_bytes = max(layout::row::bytes, layout::row::value_width / 32 * Rows);
  static constexpr loop_costs costs{
      .granule_log2 = 5,
      .piece = 72 * 1024 / token_bytes,
      .cut = 2 * Rows * layout::row::value_width * int{sizeof(float)} / token_bytes,
      .least_share = max(72 * 1024 / token_bytes, shape.tokens)};

  /// Of a wave that has a strip of the output.
  struct state {
    storage& shared;
    output_strip<layout> output;
  };

  /// Of a wave that only scores.
  struct scoring_state {
    storage& shared;
  };

  MLA_DEVICE static void prepare(storage& /*shared*/, int /*lane*/) {}

  template <class Pieces, class Body>
  MLA_DEVICE static void run(storage& shared, const Pieces& pieces, Body body) {
    if constexpr (!layout::specialized) {
      run_role(state{shared, {}}, pieces, body);
    } else if (arch::wave_index() < wave_group_waves) {
      run_role(scoring_state{shared}, pieces, body);
    } else {
      run_role(state{shared, {}}, pieces, body);
    }
  }

  MLA_DEVICE static void attend(state& mine, const decode_args<Config>& args, const piece& piece) {
    mine.output = {};
    if (arch::uniform(piece.end - piece.begin) <= 0) {
      arch::rare_path<rare::empty_piece>();  // or else its zeros would be written ahead of every piece's
                                             // loads
      return;
    }
    if constexpr (layout::specialized) {
      accumulate_piece<layout>(mine.shared, args, piece, mine.output);
    } else {
      score_and_accumulate<layout>(mine.shared, args, piece, mine.output);
    }
  }

  MLA_DEVICE static void attend(scoring_state& mine, const decode_args<Config>& args, const piece& piece) {
    if (piece.end - piece.begin > 0) score_piece<layout>(mine.shared, args, piece);
  }

  template <class Visit>
  MLA_DEVICE static void for_each_output(state& mine, const decode_args<Config>& args, const piece& piece,
                                         Visit visit) {
    mine.output.for_each(mine.shared, arch::uniform(piece.rows), reader_of(args).scale(), visit);
  }

  template <class Visit>
  MLA_DEVICE static void for_each_output(scoring_state& /*mine*/, const decode_args<Config>& /*args*/,
                                         const piece& /*piece*/, Visit /*visit*/) {}

 private:
  /// Specialized waves have no vector registers to spare for the piece and for what is left of the range.
  template <class T>
  MLA_DEVICE static T held(const T& value) {
    if constexpr (layout::specialized) {
      return in_scalar_registers(value);
    } else {
      return value;
    }
  }

  template <class State, class Pieces, class Body>
  MLA_DEVICE static void run_role(State mine, const Pieces& pieces, Body& body) {
    auto rest = pieces.assigned.range;
    piece current = pieces.assigned.first;
    do {
      rest = held(rest);
      body(mine, held(current));
      current = {};
    } while (arch::any(pieces.next(rest, current, arch::thread_index() == 0)));
  }
};

}  // namespace cdna

template <class Config, target Target, int Rows>
  requires cdna::chip<Target>
struct mainloop<Config, Target, Rows>
    : cdna::loop<Config, Target, Rows, requested_tile<Config, Target>.waves> {};

}  // namespace mla::detail
