// Where a layer's parameters are in the flat vector; -1 for those it does not have.
#pragma once
#include "common.cuh"

struct Layer {
    int n_in, n_out;
    int64 weights, bias, skip, gain;
};

struct ColumnRange {
    int begin, end;
};

// An input that reaches the network as x·scale + offset, in that column of the features.
struct Coordinate {
    int input, column;
    float scale, offset;
};

// A matrix among the parameters, and where its blocks go. They are cut into panels, `height` blocks high and `pitch`
// wide, with `across` panels side by side. Both the panels and the blocks of each go row by row.
struct StoredMatrix {
    int rows, columns, row_stride, column_stride;
    int blocks, height, pitch, across;
    int64 offset, first_block;

    DEVICE int block_row(int index) const { return panel(index) / across * height + index / pitch % height; }
    DEVICE int block_column(int index) const { return panel(index) % across * pitch + index % pitch; }
    DEVICE int panel(int index) const { return index / (height * pitch); }
};
