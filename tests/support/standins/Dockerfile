# The compose stack's third-party images, from packages, for a machine that reaches no image registry.
ARG BASE_IMAGE

FROM ${BASE_IMAGE} AS postgres
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends postgresql \
 && ln --symbolic --force /usr/lib/postgresql/*/bin/* /usr/local/bin/ \
 && install --directory --owner postgres --mode 700 /var/lib/postgresql/data
COPY start-postgres /usr/local/bin/
ENV PGDATA=/var/lib/postgresql/data
USER postgres
ENTRYPOINT ["bash", "/usr/local/bin/start-postgres"]

FROM ${BASE_IMAGE} AS s3
COPY weed /usr/bin/
