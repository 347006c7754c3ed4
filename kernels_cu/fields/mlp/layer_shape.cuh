// Where a layer's parameters are in the flat vector; -1 for those it does not have.
#pragma once
#include "common.cuh"

struct Layer {
    int n_in, n_out;
    int64 weights, bias, skip, gain;
};

// A matrix among the parameters, and where its blocks go: each row of them `pitch` blocks after the last.
struct StoredMatrix {
    int rows, columns, row_stride, column_stride, pitch;
    int64 offset, first_block;
};
