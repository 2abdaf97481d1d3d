#include "tensor.h"

#define MOST_DIMENSIONS 64

enum { DTYPE_NAME, DTYPE_CODE, DTYPE_SIZE }; /* the fields of a dtype's entry */
enum { DLPACK_CPU = 1, DLPACK_COMPLEX = 5 };

/* DLPack's DLManagedTensor, and then its shape. */
typedef struct managed {
    void *data;
    int32_t device_type, device_id, dimensions;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
    PyObject *owner;
    void (*deleter)(struct managed *);
    int64_t sizes[];
} managed;

static struct {
    PyObject *tensor_class, *strided, *from_dlpack;
    PyObject *dtypes; /* the entries, by dtype and by name */
} torch;

#define NAMES(each)                                                                                \
    each(is_cpu) each(layout) each(is_nested) each(is_conj) each(is_neg) each(is_contiguous)       \
        each(dtype) each(shape) each(data_ptr) each(storage_offset) each(untyped_storage)          \
            each(nbytes) each(requires_grad) each(requires_grad_) each(__dict__)
#define DECLARE(name) PyObject *name;
#define INTERN(name) &&(names.name = PyUnicode_InternFromString(#name))

static struct {
    NAMES(DECLARE)
} names;

PyObject *set_torch(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!(true NAMES(INTERN))) return NULL;
    if (!PyArg_ParseTuple(args, "OOOO!", &torch.tensor_class, &torch.strided, &torch.from_dlpack,
                          &PyDict_Type, &torch.dtypes))
        return NULL;
    Py_INCREF(args); /* for good */
    Py_RETURN_NONE;
}

bool torch_is_set(void) {
    return torch.dtypes;
}

/* These three take over a reference, which is NULL after an error. */
static bool is(PyObject *found, PyObject *expected) {
    Py_XDECREF(found);
    return found == expected;
}

static Py_ssize_t as_size(PyObject *found) {
    Py_ssize_t size = found ? PyLong_AsSsize_t(found) : -1;
    Py_XDECREF(found);
    return size;
}

static PyObject *entry_of(PyObject *dtype) {
    PyObject *entry = dtype ? PyDict_GetItemWithError(torch.dtypes, dtype) : NULL;
    Py_XDECREF(dtype);
    return entry;
}

static long field(PyObject *entry, int index) {
    return PyLong_AsLong(PyTuple_GET_ITEM(entry, index));
}

/* Returns -1 for sizes that no tensor has. */
static Py_ssize_t bytes_for(PyObject *entry, PyObject *shape, int64_t *sizes) {
    Py_ssize_t total = field(entry, DTYPE_SIZE);
    if (!PyTuple_Check(shape) || Py_SIZE(shape) > MOST_DIMENSIONS) return -1;
    for (Py_ssize_t i = 0; i < Py_SIZE(shape); i++)
        if ((sizes[i] = PyLong_AsSsize_t(PyTuple_GET_ITEM(shape, i))) < 0 ||
            __builtin_mul_overflow(total, sizes[i], &total))
            return -1;
    return total;
}

static bool has_no_attributes(PyObject *tensor) {
    PyObject *dict = PyObject_GetAttr(tensor, names.__dict__);
    bool is_empty = dict && PyDict_Check(dict) && !PyDict_GET_SIZE(dict);
    Py_XDECREF(dict);
    return is_empty;
}

/* Returns its dtype's entry if its bytes, in their order, are its values. */
static PyObject *examine(PyObject *tensor) {
    PyObject *entry = NULL;
    bool is_usual = (PyObject *)Py_TYPE(tensor) == torch.tensor_class &&
                    is(PyObject_GetAttr(tensor, names.is_cpu), Py_True) &&
                    is(PyObject_GetAttr(tensor, names.layout), torch.strided) &&
                    is(PyObject_GetAttr(tensor, names.is_nested), Py_False) &&
                    (entry = entry_of(PyObject_GetAttr(tensor, names.dtype))) &&
                    is(PyObject_CallMethodNoArgs(tensor, names.is_contiguous), Py_True) &&
                    is(PyObject_CallMethodNoArgs(tensor, names.is_neg), Py_False) &&
                    (field(entry, DTYPE_CODE) != DLPACK_COMPLEX ||
                     is(PyObject_CallMethodNoArgs(tensor, names.is_conj), Py_False)) &&
                    has_no_attributes(tensor);
    return is_usual ? entry : NULL;
}

/* Returns NULL unless its storage, which may have been freed or cut short, has all of its bytes. */
static char *address_of(PyObject *tensor, Py_ssize_t size, long item_size) {
    PyObject *storage = PyObject_CallMethodNoArgs(tensor, names.untyped_storage);
    Py_ssize_t stored = storage ? as_size(PyObject_CallMethodNoArgs(storage, names.nbytes)) : -1;
    Py_XDECREF(storage);
    Py_ssize_t first =
        stored < size ? -1 : as_size(PyObject_CallMethodNoArgs(tensor, names.storage_offset));
    if (first < 0 || first > (stored - size) / item_size) return NULL;
    Py_ssize_t address = as_size(PyObject_CallMethodNoArgs(tensor, names.data_ptr));
    return address < 0 ? NULL : (char *)address;
}

static PyObject *memory_and_spec(PyObject *tensor, PyObject *entry, PyObject *shape,
                                 Py_ssize_t room) {
    int64_t sizes[MOST_DIMENSIONS];
    Py_ssize_t size = bytes_for(entry, shape, sizes);
    if (size > room) Py_RETURN_FALSE;
    char *address = size > 0 ? address_of(tensor, size, field(entry, DTYPE_SIZE)) : NULL;
    if (size && !address) return NULL;
    PyObject *requires_grad = PyObject_GetAttr(tensor, names.requires_grad);
    PyObject *bare_shape = requires_grad ? PyTuple_GetSlice(shape, 0, MOST_DIMENSIONS) : NULL;
    PyObject *spec =
        bare_shape ? PyTuple_Pack(3, PyTuple_GET_ITEM(entry, DTYPE_NAME), bare_shape, requires_grad)
                   : NULL;
    PyObject *memory = spec ? buffer_new_slice(tensor, address, size) : NULL;
    PyObject *both = memory ? PyTuple_Pack(2, memory, spec) : NULL;
    Py_XDECREF(requires_grad);
    Py_XDECREF(bare_shape);
    Py_XDECREF(spec);
    Py_XDECREF(memory);
    return both;
}

PyObject *export_tensor(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "expected a tensor and a size");
    Py_ssize_t room = PyLong_AsSsize_t(args[1]);
    if (PyErr_Occurred()) return NULL;
    PyObject *entry = examine(args[0]),
             *shape = entry ? PyObject_GetAttr(args[0], names.shape) : NULL;
    PyObject *found = shape ? memory_and_spec(args[0], entry, shape, room) : NULL;
    Py_XDECREF(shape);
    if (!found && PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception))
        PyErr_Clear(); /* the general way reports it */
    return found || PyErr_Occurred() ? found : Py_NewRef(Py_None);
}

/* torch frees a tensor on any thread, and without the GIL. */
static void release(managed *self) {
    if (self->owner && Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF(self->owner);
        PyGILState_Release(state);
    }
    free(self);
}

/* torch renames a capsule as it takes its content. */
static void release_if_unused(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor")) release(PyCapsule_GetPointer(capsule, "dltensor"));
}

/* With no owner, the data is copied to behind the shape. */
static PyObject *wrap(PyObject *owner, const void *data, Py_ssize_t size, PyObject *entry,
                      int dimensions, int64_t *sizes) {
    managed *self =
        malloc(sizeof *self + dimensions * sizeof *sizes + (owner ? 0 : BUFFER_ALIGNMENT + size));
    if (!self) return PyErr_NoMemory();
    if (!owner)
        data = memcpy((void *)(((uintptr_t)(self->sizes + dimensions) + BUFFER_ALIGNMENT - 1) &
                               -BUFFER_ALIGNMENT),
                      data, size);
    *self = (managed){.data = (void *)data,
                      .device_type = DLPACK_CPU,
                      .dimensions = dimensions,
                      .lanes = 1,
                      .code = field(entry, DTYPE_CODE),
                      .bits = 8 * field(entry, DTYPE_SIZE),
                      .shape = self->sizes,
                      .owner = Py_XNewRef(owner),
                      .deleter = release};
    memcpy(self->sizes, sizes, dimensions * sizeof *sizes);
    PyObject *capsule = PyCapsule_New(self, "dltensor", release_if_unused);
    if (!capsule) return release(self), NULL;
    Py_SETREF(capsule, PyObject_CallOneArg(torch.from_dlpack, capsule));
    return capsule;
}

PyObject *tensor_new(PyObject *owner, const void *data, Py_ssize_t size, PyObject *spec) {
    if (!torch.dtypes || !PyTuple_Check(spec) || Py_SIZE(spec) != 3)
        return PyErr_Format(PyExc_TypeError, "expected a tensor's spec");
    PyObject *entry = entry_of(Py_NewRef(PyTuple_GET_ITEM(spec, 0))),
             *shape = PyTuple_GET_ITEM(spec, 1);
    int64_t sizes[MOST_DIMENSIONS];
    if (size != (entry ? bytes_for(entry, shape, sizes) : -1))
        return PyErr_Occurred()
                   ? NULL
                   : PyErr_Format(PyExc_ValueError, "a tensor's spec does not fit its bytes");
    PyObject *tensor = wrap(owner, data, size, entry, Py_SIZE(shape), sizes);
    if (tensor && PyTuple_GET_ITEM(spec, 2) == Py_True)
        Py_SETREF(tensor, PyObject_CallMethodNoArgs(tensor, names.requires_grad_));
    return tensor;
}

PyObject *tensor_over(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "expected a buffer and a tensor's spec");
    Py_buffer view;
    if (PyObject_GetBuffer(args[0], &view, PyBUF_SIMPLE)) return NULL;
    PyObject *tensor = tensor_new(args[0], view.buf, view.len, args[1]);
    PyBuffer_Release(&view);
    return tensor;
}
