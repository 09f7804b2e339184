from tests.support.managed_gateway import ADMIN, MANAGER, get_status_and_code


async def test_manage_permission_does_not_grant_query_permission(open_managed_gateway):
    managed_gateway = open_managed_gateway(route=["app"], query=["alice"])
    assert (await managed_gateway.chat("alice")).status == 200
    for principal in ADMIN, MANAGER:
        assert get_status_and_code(await managed_gateway.chat(principal)) == (403, "permission_denied")
