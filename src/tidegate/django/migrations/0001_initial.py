"""Create the outbox."""

from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    operations = (
        migrations.CreateModel(
            name="OutboxEvent",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("event_id", models.CharField(max_length=36)),
                ("tenant_id", models.CharField(max_length=36)),
                ("env", models.CharField(max_length=4)),
                ("type", models.CharField(max_length=128)),
                ("data", models.TextField()),
                ("created_at", models.DateTimeField()),
                ("refused_at", models.DateTimeField(null=True, blank=True)),
                ("refusal", models.TextField(null=True, blank=True)),
            ],
            options={"db_table": "tidegate_outbox"},
        ),
        migrations.AddIndex(
            model_name="outboxevent",
            index=models.Index(
                fields=["id"], name="tidegate_outbox_waiting", condition=models.Q(refused_at=None)
            ),
        ),
    )
