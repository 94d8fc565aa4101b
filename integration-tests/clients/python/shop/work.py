"""What the application does with its models."""

from collections.abc import Callable
from decimal import Decimal

from django.contrib.postgres.aggregates import ArrayAgg
from django.db import IntegrityError, connection, transaction
from django.db.models import Count, Exists, F, OuterRef, Subquery, Sum, Window
from django.db.models.functions import Rank
from django_multitenant.utils import set_current_tenant, unset_current_tenant

from shop.models import Country, Product, Purchase, Store


def fill() -> None:
    countries = Country.objects.bulk_create([Country(name="Peru"), Country(name="Japan")])
    for number in range(6):
        store = Store.objects.create(name=f"store {number}", country=countries[number % 2])
        set_current_tenant(store)
        products = Product.objects.bulk_create(
            [Product(title=f"item {it}", price=number + it, tags=["new"] * it, details={"size": it}) for it in range(4)]
        )
        for product in products[: number % 4 + 1]:
            Purchase.objects.create(product=product, quantity=number + 1)
        unset_current_tenant()


def serve_one_tenant() -> None:
    set_current_tenant(Store.objects.get(name="store 3"))
    print([(it.product.title, it.store.country.name) for it in Purchase.objects.select_related().order_by("id")])
    with transaction.atomic():
        product = Product.objects.select_for_update().get(title="item 1")
        product.price += Decimal("0.25")
        product.save()
    print(Product.objects.update_or_create(title="item 9", defaults={"price": 9})[1])
    print(Product.objects.filter(details__size__gte=2).update(price=F("price") * 2))
    print(Product.objects.get(title="item 0").delete())
    print(list(Product.objects.order_by("id").values()))
    unset_current_tenant()


def report() -> None:
    revenue = Sum(F("purchase__quantity") * F("purchase__product__price"))
    print(list(Store.objects.values("country__name").annotate(revenue=revenue).order_by("country__name")))
    print(list(Store.objects.annotate(products=Count("product")).order_by("id").values_list("name", "products")))
    dearest = Product.objects.filter(store=OuterRef("pk")).order_by("-price").values("title")[:1]
    print(list(Store.objects.annotate(dearest=Subquery(dearest)).order_by("id").values_list("dearest", flat=True)))
    unsold = Product.objects.filter(~Exists(Purchase.objects.filter(product=OuterRef("pk"))), tags__contains=["new"])
    print(unsold.aggregate(ids=ArrayAgg("id", order_by="id")))
    ranked = Product.objects.annotate(rank=Window(Rank(), partition_by="title", order_by="-price")).filter(rank=1)
    print(list(ranked.order_by("id").values_list("title", "price")))
    print([len(it.product_set.all()) for it in Store.objects.prefetch_related("product_set").order_by("id")])
    print(sum(product.price for product in Product.objects.iterator(chunk_size=5)))


def write_across_tenants() -> None:
    products = list(Product.objects.filter(title="item 2"))
    for product in products:
        product.tags = [f"store {product.store_id}"]
    print(Product.objects.bulk_update(products, ["tags"]))
    again = [Product(store=store, title="item 3", price=1) for store in Store.objects.order_by("id")]
    Product.objects.bulk_create(again, update_conflicts=True, unique_fields=["store", "title"], update_fields=["price"])
    print([product.pk for product in again], Store.objects.filter(name="store 0").delete())


def break_constraints() -> None:
    def orphan() -> None:
        Purchase.objects.bulk_create([Purchase(store=Store.objects.latest("id"), product_id=1000)])

    def check_early() -> None:
        orphan()
        connection.check_constraints()
        print("unnoticed")

    attempts: list[Callable[[], object]] = [orphan, check_early, lambda: Product.objects.update(title="same")]
    for attempt in attempts:
        try:
            with transaction.atomic():
                Product.objects.update(price=0)
                attempt()
        except IntegrityError as error:
            print(str(error).splitlines()[0])
    print(Product.objects.aggregate(Sum("price")), Purchase.objects.count())


STEPS = (fill, serve_one_tenant, report, write_across_tenants, break_constraints)
