"""What a Python example takes for granted, by a name that it uses without defining."""

GIVEN = {
    "app": "import fastapi; app = fastapi.FastAPI()",
    "tenant_id": "tenant_id = 'TENANT_ID'",
    "transaction": """
import django, django.conf, django.core.management, types
django.conf.settings.configure(
    INSTALLED_APPS=['tidegate.django'],
    DATABASES={'default': {'ENGINE': 'django.db.backends.sqlite3', 'NAME': ':memory:'}},
)
django.setup()
django.core.management.call_command('migrate')
invoice = types.SimpleNamespace(number=1, save=lambda: None)
""",
    "APIKey": """
import django, django.conf, django.core.management
django.conf.settings.configure(
    INSTALLED_APPS=['rest_framework_api_key'],
    DATABASES={'default': {'ENGINE': 'django.db.backends.sqlite3', 'NAME': ':memory:'}},
)
django.setup()
django.core.management.call_command('migrate')
""",
    "cursor": """
import types, urllib3
def get(path, params):
    headers = {'Authorization': 'Bearer krsk_…'}
    return urllib3.request('GET', 'https://limits.example' + path, fields=params, headers=headers)
http, cursor, handle_unless_seen = types.SimpleNamespace(get=get), '', print
""",
}
