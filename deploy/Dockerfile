# From the project's root: docker build --file deploy/Dockerfile --tag tidegate .
FROM python:3.11-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY src src
RUN python -m venv /opt/tidegate \
    && /opt/tidegate/bin/pip install --no-cache-dir --constraint constraints.txt '.[all]'

FROM python:3.11-slim-bookworm
RUN useradd --system --uid 8470 tidegate && install -d -o tidegate -m 700 /var/lib/tidegate
COPY --from=build /opt/tidegate /opt/tidegate
ENV PATH=/opt/tidegate/bin:$PATH TIDEGATE_DATA_DIR=/var/lib/tidegate
USER tidegate
VOLUME /var/lib/tidegate
EXPOSE 8470
# urllib3, since urllib would send the check to a proxy that the container's variables name.
HEALTHCHECK --interval=10s --start-period=30s CMD ["python", "-c", \
    "import urllib3; assert urllib3.request('GET', 'http://127.0.0.1:8470/health/ready', timeout=5, retries=False).status == 200"]
ENTRYPOINT ["tidegate"]
CMD ["serve", "--host", "0.0.0.0"]
