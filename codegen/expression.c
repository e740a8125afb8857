// Prints a nest's values as expressions and statements, in the subset that C and CUDA share.
#include "codegen/expression.h"

#include <assert.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

// Operator precedence. Compilers warn about mixing the loosest, so those never mix.
typedef enum { BINDS_LOOSELY, BINDS_SUM, BINDS_PRODUCT, BINDS_PREFIX, BINDS_WHOLE } Binding;

// The build lists the functions that each prelude defines. A row of ir/ops.h or support/dtypes.h
// that needs one more fails to compile here, as in "prelude_cu_defines_erf_f32 undeclared".
#include "prelude_functions.h"
#define DEFINED(function) prelude_c_defines_##function, prelude_cu_defines_##function,
#define FOR_FLOATS(name) DEFINED(name##_f32)
#define FOR_NUMBERS(name) DEFINED(name##_f32) DEFINED(name##_i32)
#define CALLED(id, name, operands, takes, ...) FOR_##takes(name)
#define CONVERTED(id, name, host, kernel, ...)                                                     \
  WHEN_##kernel(DEFINED(name##_to_f32) DEFINED(f32_to_##name))
__attribute__((unused)) static const int needed[] = {MLC_FUNCTIONS(CALLED) MLC_DTYPES(CONVERTED)};

const char *element_type(DType dtype) {
  return dtype_table[dtype].c_type;
}

const char *variable_type(DType dtype) {
  return dtype_is_floating(dtype) ? "float" : "int";
}

static void print_constant(FILE *out, const Value *value) {
  float number = (float)value->number;
  if (value->dtype != DTYPE_F32 && value->number == INT32_MIN) {
    fputs("(-2147483647 - 1)", out);
  } else if (value->dtype != DTYPE_F32) {
    fprintf(out, "%d", (int)value->number);
  } else if (!isfinite(number)) {
    fputs(isnan(number) ? "NAN" : number < 0 ? "-INFINITY" : "INFINITY", out);
  } else {
    char text[32];
    for (int digits = FLT_DIG; digits <= FLT_DECIMAL_DIG; digits++) {
      snprintf(text, sizeof text, "%.*g", digits, number);
      if (strtof(text, NULL) == number)
        break;
    }
    fprintf(out, "%s%sF", text, strpbrk(text, ".e") ? "" : ".0");
  }
}

static void print_term(FILE *out, const char *cast, const char *name, bool opaque, int64_t stride,
                       bool *first) {
  if (!stride)
    return;
  fputs(*first ? (stride < 0 ? "-" : "") : stride < 0 ? " - " : " + ", out);
  *first = false;
  if (name)
    fprintf(out, opaque ? "%sopaque(%s)%s" : "%s%s%s", cast, name, llabs(stride) == 1 ? "" : " * ");
  if (!name || llabs(stride) != 1)
    fprintf(out, "%lld", llabs(stride));
}

void print_index(FILE *out, const Nest *nest, const Index *index) {
  bool first = true;
  for (int i = 0; i < index->terms.count; i++) {
    const Term *term = &index->terms.items[i];
    if (term->value->kind == VALUE_NUMBER)
      print_term(out, "", term->value->parameter->name, false, term->stride, &first);
    else
      print_term(out, nest->wide ? "(i64)" : "", term->value->name, term->value->op == OP_SELECT,
                 term->stride, &first);
  }
  for (int i = 0; i < nest->loop_count; i++)
    if (nest->loops[i].extent > 1)
      print_term(out, "", nest->loops[i].name, false, index->strides[i], &first);
  print_term(out, "", NULL, false, index->base, &first);
  if (first)
    fputc('0', out);
}

// On integers, which may overflow, operators too are calls to the prelude.
static bool is_operator(const Value *value) {
  return op_table[value->op].symbol && value->dtype != DTYPE_I32;
}

static Binding operator_binding(Op op) {
  if (op_table[op].min_operands == 1)
    return BINDS_PREFIX;
  return op == OP_ADD || op == OP_SUB   ? BINDS_SUM
         : op == OP_MUL || op == OP_DIV ? BINDS_PRODUCT
                                        : BINDS_LOOSELY;
}

static Binding binding_of(const Value *value) {
  if (!value->inlined)
    return BINDS_WHOLE;
  if (value->kind == VALUE_CONSTANT)
    return signbit(value->number) ? BINDS_PREFIX : BINDS_WHOLE;
  if (value->kind == VALUE_POSITION)
    return BINDS_PREFIX;
  if (value->op == OP_CAST)
    return value->dtype == DTYPE_BOOL ? BINDS_LOOSELY : BINDS_PREFIX;
  if (value->op == OP_SELECT)
    return value->dtype == DTYPE_F32 ? BINDS_WHOLE : BINDS_LOOSELY;
  if (value->op == OP_NOT)
    return BINDS_LOOSELY;
  return is_operator(value) ? operator_binding(value->op) : BINDS_WHOLE;
}

static void print_bound(FILE *out, const Nest *nest, const Value *value, Binding minimum) {
  bool enclose = binding_of(value) < minimum;
  fputs(enclose ? "(" : "", out);
  print_use(out, nest, value);
  fputs(enclose ? ")" : "", out);
}

static void print_call(FILE *out, const Nest *nest, const char *function, const char *suffix,
                       const Value *value) {
  fprintf(out, "%s%s(", function, suffix);
  for (int i = 0; i < value->operand_count; i++) {
    fputs(i ? ", " : "", out);
    print_use(out, nest, value->operands[i]);
  }
  fputc(')', out);
}

static void print_cast(FILE *out, const Nest *nest, const Value *value) {
  const Value *x = value->operands[0];
  if (value->dtype == DTYPE_BOOL) {
    print_bound(out, nest, x, BINDS_SUM);
    fputs(" != 0", out);
  } else if (x->dtype == DTYPE_F32) {
    print_call(out, nest, "f32_to_i32", "", value);
  } else {
    fprintf(out, "(%s)", variable_type(value->dtype));
    print_bound(out, nest, x, BINDS_PREFIX);
  }
}

static void print_compute(FILE *out, const Nest *nest, const Value *value) {
  Value *const *operands = value->operands;
  Binding binding = operator_binding(value->op);
  if (value->op == OP_CAST) {
    print_cast(out, nest, value);
  } else if (value->op == OP_SELECT && value->dtype == DTYPE_F32) {
    print_call(out, nest, "blend", "", value);
  } else if (value->op == OP_SELECT) {
    for (int i = 0; i < 3; i++) {
      fputs(i == 0 ? "" : i == 1 ? " ? " : " : ", out);
      print_bound(out, nest, operands[i], BINDS_SUM);
    }
  } else if (!is_operator(value)) {
    print_call(out, nest, op_table[value->op].name, value->dtype == DTYPE_F32 ? "_f32" : "_i32",
               value);
  } else if (binding == BINDS_PREFIX) {
    fputs(op_table[value->op].symbol, out);
    print_bound(out, nest, operands[0], BINDS_WHOLE);
  } else {
    print_bound(out, nest, operands[0], binding == BINDS_LOOSELY ? BINDS_SUM : binding);
    fprintf(out, " %s ", op_table[value->op].symbol);
    print_bound(out, nest, operands[1], binding + 1);
  }
}

static void print_element(FILE *out, const Nest *nest, const Value *value, const char *element) {
  if (element) {
    fputs(element, out);
    return;
  }
  fprintf(out, "%s[", value->parameter->name);
  print_index(out, nest, value->index);
  fputc(']', out);
}

// Whether the prelude's conversions to and from float32 stand between memory and arithmetic.
static bool converts(DType dtype) {
  return dtype_is_floating(dtype) && dtype != DTYPE_F32;
}

static void print_loaded(FILE *out, const Nest *nest, const Value *value, const char *element) {
  DType dtype = value->parameter->dtype;
  bool widens = converts(dtype);
  if (widens)
    fprintf(out, "%s_to_f32(", dtype_names[dtype]);
  print_element(out, nest, value, element);
  fputs(widens ? ")" : "", out);
}

static void print_definition(FILE *out, const Nest *nest, const Value *value, const char *element) {
  switch (value->kind) {
  case VALUE_CONSTANT: print_constant(out, value); break;
  case VALUE_LOAD: print_loaded(out, nest, value, element); break;
  case VALUE_POSITION:
    fputs("(int)(", out);
    print_index(out, nest, value->index);
    fputc(')', out);
    break;
  case VALUE_RANDOM:
    fprintf(out, "random_uniform(%s, ", value->parameter->name);
    print_use(out, nest, value->operands[0]);
    fputs(", ", out);
    print_index(out, nest, value->index);
    fputc(')', out);
    break;
  default:
    assert(value->kind == VALUE_COMPUTE);
    print_compute(out, nest, value);
    break;
  }
}

void print_use(FILE *out, const Nest *nest, const Value *value) {
  if (value->inlined)
    print_definition(out, nest, value, NULL);
  else
    fputs(value->name, out);
}

const char *reduce_identity(const Value *reduce) {
  bool is_float = reduce->dtype == DTYPE_F32;
  switch (reduce->op) {
  case OP_MAX: return is_float ? "-INFINITY" : "-2147483647 - 1";
  case OP_MIN: return is_float ? "INFINITY" : "2147483647";
  case OP_SUM: return is_float ? "0.0F" : "0";
  default: unhandled_op(reduce->op);
  }
}

const char *reduce_function(const Value *reduce) {
  bool is_float = reduce->dtype == DTYPE_F32;
  switch (reduce->op) {
  case OP_MAX: return is_float ? "maximum_f32" : "maximum_i32";
  case OP_MIN: return is_float ? "minimum_f32" : "minimum_i32";
  case OP_SUM: return is_float ? NULL : "add_i32";
  default: unhandled_op(reduce->op);
  }
}

static void print_store(FILE *out, const Nest *nest, const Value *store, const char *element) {
  DType dtype = store->parameter->dtype;
  bool adds = store->kind == VALUE_ADD_TO;
  print_element(out, nest, store, element);
  fputs(adds && dtype == DTYPE_F32 ? " += " : " = ", out);
  bool function = converts(dtype) || (adds && dtype == DTYPE_I32);
  if (converts(dtype))
    fprintf(out, "f32_to_%s(", dtype_names[dtype]);
  else if (function)
    fputs("add_i32(", out);
  if (function && adds) {
    print_loaded(out, nest, store, element);
    fputs(dtype == DTYPE_I32 ? ", " : " + ", out);
  }
  print_bound(out, nest, store->operands[0], function && adds ? BINDS_PRODUCT : BINDS_LOOSELY);
  fputs(function ? ")" : "", out);
}

void print_statement(FILE *out, const Nest *nest, const Value *value, const char *element) {
  switch (value->kind) {
  case VALUE_STORE:
  case VALUE_ADD_TO: print_store(out, nest, value, element); break;
  case VALUE_GUARD:
    fputs("if (!", out);
    print_bound(out, nest, value->operands[0], BINDS_WHOLE);
    fputs(") continue", out);
    break;
  case VALUE_REDUCE: {
    const char *function = reduce_function(value);
    if (function)
      fprintf(out, "%s = %s(%s, ", value->name, function, value->name);
    else
      fprintf(out, "%s += ", value->name);
    print_use(out, nest, value->operands[0]);
    fputs(function ? ")" : "", out);
    break;
  }
  default:
    fprintf(out, "const %s %s = ", variable_type(value->dtype), value->name);
    print_definition(out, nest, value, element);
    break;
  }
  fputc(';', out);
}
