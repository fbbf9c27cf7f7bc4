"""The outbox's table in Django's terms. Write to it with `tidegate.django.emit`."""

from django.db import models

from tidegate._outbox.rows import TABLE_NAME, WAITING_INDEX


class OutboxEvent(models.Model):
    id = models.BigAutoField(primary_key=True)
    event_id = models.CharField(max_length=36)
    tenant_id = models.CharField(max_length=36)
    env = models.CharField(max_length=4)
    type = models.CharField(max_length=128)
    data = models.TextField()
    created_at = models.DateTimeField()
    refused_at = models.DateTimeField(null=True, blank=True)
    refusal = models.TextField(null=True, blank=True)

    class Meta:
        db_table = TABLE_NAME
        indexes = (
            models.Index(fields=["id"], name=WAITING_INDEX, condition=models.Q(refused_at=None)),
        )

    def __str__(self) -> str:
        return f"{self.type} {self.event_id}"
