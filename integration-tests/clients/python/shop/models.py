from django.contrib.postgres.fields import ArrayField
from django.db import models
from django.db.models.functions import Now
from django_multitenant.fields import TenantForeignKey
from django_multitenant.models import TenantModel


class Country(models.Model):
    name = models.CharField(max_length=40, unique=True)


class Store(TenantModel):
    name = models.CharField(max_length=40)
    country = models.ForeignKey(Country, on_delete=models.PROTECT)

    class TenantMeta:
        tenant_field_name = "id"


class Product(TenantModel):
    store = models.ForeignKey(Store, on_delete=models.CASCADE)
    title = models.CharField(max_length=80)
    price = models.DecimalField(max_digits=8, decimal_places=2)
    tags = ArrayField(models.TextField(), default=list)
    details = models.JSONField(default=dict)

    class Meta:
        constraints = (
            models.UniqueConstraint(fields=["store", "title"], name="one_title_in_a_store"),
            models.CheckConstraint(condition=models.Q(price__gte=0), name="no_negative_price"),
        )

    class TenantMeta:
        tenant_field_name = "store_id"


class Purchase(TenantModel):
    store = models.ForeignKey(Store, on_delete=models.CASCADE)
    product = TenantForeignKey(Product, on_delete=models.CASCADE)
    shipped_to = models.ForeignKey(Country, null=True, on_delete=models.SET_NULL)
    quantity = models.PositiveIntegerField(default=1)
    made = models.DateTimeField(db_default=Now())

    class Meta:
        indexes = (models.Index(fields=["store", "-made"], name="latest_purchases"),)

    class TenantMeta:
        tenant_field_name = "store_id"
