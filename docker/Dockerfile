# Build from the repository's root. For the GPU variant, add --build-arg EXTRAS=[gpu].
# Neither needs a CUDA toolkit: NVIDIA's container runtime brings the host's driver.
FROM python:3.12-slim AS build
ARG EXTRAS=""
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY compiler compiler
COPY kernel_cache kernel_cache
COPY kernelmill kernelmill
COPY service service
RUN python -m venv /opt/kernelmill \
    && /opt/kernelmill/bin/pip install --no-cache-dir -c constraints.txt ".${EXTRAS}"

FROM python:3.12-slim
COPY --from=build /opt/kernelmill /opt/kernelmill
RUN useradd --uid 10001 --create-home kernelmill \
    && install -d -o 10001 -g 10001 /var/lib/kernelmill
USER 10001
WORKDIR /home/kernelmill
ENV PATH=/opt/kernelmill/bin:$PATH
EXPOSE 8000
ENTRYPOINT ["kernelmill"]
CMD ["serve", "--host", "0.0.0.0"]
