"""A cuDNN that offers one plan for any convolution, and computes nothing."""

import subprocess

LIBRARY = "libcudnn.so.9"
BODIES = {
    "cudnnGetVersion": "() { return 92000; }",
    "cudnnGetCudartVersion": "() { return 13000; }",
    "cudnnGetErrorString": '() { return (long) "stand-in"; }',
    "cudnnBackendCreateDescriptor": "(int kind, void **made) { *made = calloc(1, 64); return 0; }",
    "cudnnBackendGetAttribute": """(void *of, int name, int type, long room, long *count,
            void *out) {
        enum { BOOLEAN = 2, INT64 = 3, DESCRIPTOR = 15 };
        if (count) *count = type == INT64 || type == DESCRIPTOR;
        if (out && room && type != DESCRIPTOR && type != BOOLEAN)
            memset(out, 0, type == INT64 ? 8 : 4);
        return 0;
    }""",
}
CREATES, SUCCEEDS = "(void **made) { *made = malloc(64); return 0; }", "() { return 0; }"


def build(real, folder):
    """With every function that the `real` library exports."""
    listed = subprocess.check_output(["nm", "-D", "--defined-only", real], text=True).split()
    names = {word.partition("@")[0] for word in listed if word.startswith("cudnn")}
    source = "#include <stdlib.h>\n#include <string.h>\n" + "".join(
        f"long {name}{BODIES.get(name, CREATES if name.startswith('cudnnCreate') else SUCCEEDS)}\n"
        for name in names
    )
    command = ["gcc", "-w", "-shared", "-fPIC", "-xc", "-", "-o", folder / LIBRARY]
    subprocess.run([*command, f"-Wl,-soname,{LIBRARY}"], input=source, text=True, check=True)
