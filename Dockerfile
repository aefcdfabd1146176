# docker build -t evalsvc .                                 CUDA; it also runs with no GPU
# docker build -t evalsvc:cpu --build-arg FLAVOUR=cpu .     slim
#
# The CUDA libraries come as wheels and the driver from the engine, so both share one base:
# any Debian-like image with Python 3.14 and its venv module.
ARG BASE_IMAGE=python:3.14-slim-trixie
ARG FLAVOUR=cuda


FROM ${BASE_IMAGE} AS installer
# For both pip and uv; "--no-index --find-links DIR" builds with no network.
ARG PACKAGE_SOURCE=""
ENV UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_CONSTRAINT=/source/constraints.txt
WORKDIR /source
COPY constraints.txt ./
RUN python3 -m venv /opt/installer \
    && /opt/installer/bin/pip install --no-cache-dir ${PACKAGE_SOURCE} -c constraints.txt uv \
    && python3 -m venv --without-pip /opt/evalsvc
ENV PATH=/opt/installer/bin:$PATH VIRTUAL_ENV=/opt/evalsvc
COPY pyproject.toml ./
# Box2D is compiled. Leave this empty where PACKAGE_SOURCE has a wheel of it.
ARG BUILD_TOOLS="swig g++"
RUN [ -z "${BUILD_TOOLS}" ] \
    || { apt-get update && apt-get install --yes --no-install-recommends ${BUILD_TOOLS}; }


FROM installer AS libraries-cuda
ARG PACKAGE_SOURCE=""
RUN uv pip install ${PACKAGE_SOURCE} -r pyproject.toml --extra box2d --extra serve \
    --extra cluster --extra cuda


FROM installer AS libraries-cpu
ARG PACKAGE_SOURCE=""
RUN uv pip install ${PACKAGE_SOURCE} -r pyproject.toml --extra box2d --extra serve \
    --extra cluster --torch-backend cpu
# The same build of ONNX Runtime as everywhere else, less its 300 MB of CUDA kernels.
RUN rm -f /opt/evalsvc/lib/*/site-packages/onnxruntime/capi/libonnxruntime_providers_cuda.so


FROM libraries-${FLAVOUR} AS libraries
# The libraries' own tests, and what only C and C++ programs use.
RUN cd /opt/evalsvc/lib/*/site-packages \
    && rm -r torch/include && rm -rf torch/test onnxruntime/capi/libonnxruntime.so* \
    && find torch/bin -type f ! -name torch_shm_manager -delete \
    && find dask matplotlib networkx pandas scipy sympy -name tests -prune -exec rm -r {} +


# Apart from the libraries, so that a change of code rebuilds only a small layer.
FROM installer AS package
ARG PACKAGE_SOURCE=""
COPY README.md ./
COPY evalsvc evalsvc
COPY trainer trainer
RUN uv pip install ${PACKAGE_SOURCE} --no-deps .


FROM ${BASE_IMAGE}
COPY --from=libraries /opt/evalsvc /opt/evalsvc
COPY --from=package /opt/evalsvc /opt/evalsvc
COPY scripts/entrypoint /usr/local/bin/entrypoint
# A new named volume takes this owner, so that it too is used without root.
RUN install -d -o 1000 -g 1000 /data
# The folder's owner has no account here, and libraries look for a name and a home.
ENV PATH=/opt/evalsvc/bin:$PATH HOME=/tmp USER=evalsvc ORT_DISABLE_TELEMETRY=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /data
EXPOSE 8000
ENTRYPOINT ["sh", "/usr/local/bin/entrypoint"]
CMD ["--help"]
