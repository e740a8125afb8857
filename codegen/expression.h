// The text of a nest's values, which is the same in C and in CUDA. It calls the preludes' helpers,
// and expects each loop variable under its name: an `int` will do unless the nest is wide.
#ifndef MLC_CODEGEN_EXPRESSION_H
#define MLC_CODEGEN_EXPRESSION_H

#include <stdio.h>

#include "codegen/nest.h"

const char *element_type(DType dtype);  // in memory: a type of the prelude, or int or float
const char *variable_type(DType dtype); // int or float; a boolean is an int, 0 or 1

void print_index(FILE *out, const Nest *nest, const Index *index);
// A use of the value: its name, or its expression if it is inlined.
void print_use(FILE *out, const Nest *nest, const Value *value);
// What a reduction starts from.
const char *reduce_identity(const Value *reduce);
// The prelude's function that joins two values of a reduction; NULL for a floating-point sum, which
// is `+`.
const char *reduce_function(const Value *reduce);

// One line, without indentation or line end. The caller declares the variable of a REDUCE, and a
// GUARD is `if (!test) continue;`. Where `element` is not NULL, it stands for parameter[index] in a
// load or store, such as one lane of a vector.
void print_statement(FILE *out, const Nest *nest, const Value *value, const char *element);

#endif
