// What every kernel of the family is told about a product (ops/linear/problem.py):
//
//   out[batch, token, :] = epilogue(x[batch, token, :] . weight[batch, feature, :])
//
// A gated product has two features per output: all the gates, then all the ups.
//
// Constants: T (what the tensor cores multiply), Out, Bias, HAS_BIAS, HAS_ACTIVATION, ACTIVATION,
// GATED.
#pragma once

#include "common/arrays.cuh"

constexpr int OUTPUT_FEATURES = GATED ? 2 : 1;

struct Operand {
  Rows<const T> values;  // [batch, row, depth]
};

struct Problem {
  Operand x;
  Operand weight;
  Rows<const Bias> bias;  // [batch, feature]
  Rows<Out> out;          // [batch, token, output]
  int tokens;
  int outputs;
  int depth;
};
