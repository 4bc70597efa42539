# torch's wheels carry their own CUDA libraries, so the host needs only its driver.
# Without a GPU the same image runs on the CPU.
FROM python:3.12-slim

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

ENTRYPOINT ["ldr"]
CMD ["--help"]
