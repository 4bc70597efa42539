# torch's wheels carry their own CUDA libraries, so the host needs only its driver.
# Without a GPU the same image runs on the CPU.
FROM python:3.12-slim

# Triton builds its launchers with a C compiler. The CPU kernels need none.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

ARG TORCH=torch==2.13.0
RUN pip install --no-cache-dir "$TORCH"

WORKDIR /src
COPY pyproject.toml README.md ./
COPY ldr ldr
COPY configs configs
RUN pip install --no-cache-dir .

RUN useradd --create-home --uid 1000 ldr && install -d -o ldr /data
USER ldr
WORKDIR /data
# torch looks up the user's name, which an id given with `docker run --user` does not have.
ENV USER=ldr NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Such a user has no home either, and kernels that are kept with the data outlive the container.
ENV NUMBA_CACHE_DIR=/data/.ldr-kernels/numba TRITON_CACHE_DIR=/data/.ldr-kernels/triton

ENTRYPOINT ["ldr"]
CMD ["--help"]
