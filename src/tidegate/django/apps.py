"""`tidegate.django` as an installed app, which only the outbox needs."""

from django.apps import AppConfig


class TidegateConfig(AppConfig):
    name = "tidegate.django"
    label = "tidegate"
    verbose_name = "Tidegate"
