"""The Open Inference Protocol, through Triton's own client and as raw requests."""

import json
import re

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from recsys import Scorer
from tests.serving.shop import CONTEXT, ROWS, exported, scores_of
from tests.support.servers import ROOT, serving_in_thread

INFER = "/v2/models/recsys/infer"
TENSORS = {
    "user": np.array(["013"], object),
    "shown_at": np.array([[CONTEXT["shown_at"]]], object),
    "marché": np.array(["été"] * 3, object),
    "zone": np.array([105], np.int32),
    "item": np.array([[row["item"]] for row in ROWS], object),
    "price": np.array([30.6, 20.82, np.nan]),
    "tags": np.array([["b", "e"], ["c", ""], ["", ""]], object),
}


@pytest.fixture(scope="module")
def ranking(tmp_path_factory):
    return exported(tmp_path_factory, "ranking")


@pytest.fixture(scope="module")
def server(ranking):
    with serving_in_thread(ranking, "--max-rows", 100) as client:
        yield client


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.base_url.netloc.decode()) as client:
        yield client


def inputs_of(tensors, binary=lambda name: True):
    return [
        triton.InferInput(name, it.shape, np_to_triton_dtype(it.dtype)).set_data_from_numpy(
            it, binary(name)
        )
        for name, it in tensors.items()
    ]


def test_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("recsys")
    assert client.is_model_ready("recsys", "1")
    assert not client.is_model_ready("recsys", "2")
    assert not client.is_model_ready("other")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    model = client.get_model_metadata("recsys")
    assert model == client.get_model_metadata("recsys", "1")
    assert model["outputs"] == [{"name": "score", "datatype": "FP64", "shape": [-1]}]
    assert {"name": "price", "datatype": "FP64", "shape": [-1]} in model["inputs"]
    assert {"name": "recent", "datatype": "BYTES", "shape": [-1, -1]} in model["inputs"]


@pytest.mark.parametrize("binary_output", [None, False, True])
@pytest.mark.parametrize("binary", [[], ["item", "zone"], list(TENSORS)])
def test_tensors_as_json_and_as_bytes_score_as_rows_do(binary, binary_output, client, ranking):
    outputs = (
        None if binary_output is None else [triton.InferRequestedOutput("score", binary_output)]
    )
    inputs = inputs_of(TENSORS, binary.__contains__)
    result = client.infer("recsys", inputs, "1", outputs, request_id="r7")
    assert result.as_numpy("score").tolist() == pytest.approx(scores_of(ranking), abs=1e-6)
    assert ("data" in result.get_output("score")) == (binary_output is False)
    assert result.get_response()["id"] == "r7"
    assert result.get_response()["parameters"]["unknown.item"] == 1


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_one_list_is_shared_by_all_rows(compression, client, ranking):
    inputs = inputs_of(TENSORS | {"recent": np.array([["i1", "i2", "i3"]], object)})
    found = client.infer("recsys", inputs, request_compression_algorithm=compression)
    wanted = Scorer.load(ranking).score(ROWS, context=CONTEXT | {"recent": ["i1", "i2", "i3"]})
    np.testing.assert_allclose(found.as_numpy("score"), wanted, atol=1e-6)


def test_one_row_and_none(client, ranking):
    for rows in (1, 0):
        inputs = inputs_of({name: it[:rows] for name, it in TENSORS.items()})
        found = client.infer("recsys", inputs).as_numpy("score")
        assert found.tolist() == pytest.approx(scores_of(ranking)[:rows], abs=1e-6)


def test_several_tasks_and_weighted_lists(tmp_path_factory):
    export = exported(tmp_path_factory, "tasks")
    context = {"user": 1, "item": "i2", "day": "20/01/2024", "price": 0.5}
    rows = {"tags": [["a", "b"], ["b"]], "strengths": [[0.5, 2], [3]]}
    tensors = {
        "user": np.array([1], np.uint64),
        "item": np.array(["i2"], object),
        "day": np.array(["20/01/2024"], object),
        "price": np.array([0.5], np.float16),
        "tags": np.array([["a", "b"], ["b", ""]], object),
        "strengths": np.array([[0.5, 2], [3, np.nan]], np.float32),
    }
    narrow = {name: it[-1:, :1] if it.ndim == 2 else it for name, it in tensors.items()}
    with (
        serving_in_thread(export, token="secret") as server,
        triton.InferenceServerClient(server.base_url.netloc.decode()) as client,
    ):
        token = {"headers": {"Authorization": "Bearer secret"}}
        assert client.get_model_metadata("recsys", **token)["outputs"][0]["shape"] == [-1, 2]
        found = client.infer("recsys", inputs_of(tensors), **token).as_numpy("score")
        last = client.infer("recsys", inputs_of(narrow), **token).as_numpy("score")
    np.testing.assert_allclose(found, Scorer.load(export).score(rows, context=context), atol=1e-6)
    np.testing.assert_allclose(last, found[1:], atol=1e-6)


def test_the_client_shows_our_message(client):
    with pytest.raises(InferenceServerException, match="no column 'price'"):
        client.infer("recsys", inputs_of({k: v for k, v in TENSORS.items() if k != "price"}))
    with pytest.raises(InferenceServerException, match="no model 'other'"):
        client.infer("other", inputs_of(TENSORS))


def test_data_may_be_nested(server, ranking):
    inputs = [
        {"name": n, "shape": t.shape, "datatype": np_to_triton_dtype(t.dtype), "data": t.tolist()}
        for n, t in (TENSORS | {"price": np.array([30.6, 20.82, 0])}).items()
    ]
    inputs[5]["data"][2] = None
    [output] = server.answer(INFER, inputs=inputs)["outputs"]
    assert output["data"] == pytest.approx(scores_of(ranking), abs=1e-6)


def item(**changes):
    return {"name": "item", "shape": [2], "datatype": "BYTES", "data": ["a", "b"]} | changes


def in_bytes(size, **changes):
    return item(data=None, parameters={"binary_data_size": size}, **changes)


@pytest.mark.parametrize(
    ("body", "raw", "named"),
    [
        ({"inputs": []}, b"", "inputs"),
        ({"inputs": [item(shape=[3])]}, b"", "'item': it has 2 values"),
        ({"inputs": [item(shape=[-1])]}, b"", "inputs[0].shape[0]"),
        ({"inputs": [item(shape=[1, 1, 2])]}, b"", "inputs[0].shape"),
        ({"inputs": [item(shape=[2, 2], data=[["a"], ["b", "c", "d"]])]}, b"", "'item': data"),
        ({"inputs": [item(datatype="TEXT")]}, b"", "'item': the datatype"),
        ({"inputs": [item(datatype="INT64")]}, b"", "'item': data must be INT64"),
        ({"inputs": [item(data=None)]}, b"", "'item': give either"),
        ({"inputs": [item(), item()]}, b"", "'item': it is given twice"),
        ({"inputs": [item(), item(name="user", shape=[3])]}, b"", "'user': it has 3 rows"),
        ({"inputs": [item(name="itme")]}, b"", "'itme'"),
        ({"inputs": [item(shape=[2**30, 0], data=[])]}, b"", "--max-rows"),
        ({"inputs": [item()], "outputs": [{"name": "logit"}]}, b"", "'logit'"),
        (
            {
                "inputs": [item()],
                "outputs": [{"name": "score", "parameters": {"classification": 1}}],
            },
            b"",
            "'classification'",
        ),
        ({"inputs": [item()], "parameters": {"binary_data_output": 1}}, b"", "binary_data_output"),
        ({"inputs": [item()]}, b"more", "binary_data_size"),
        ({"inputs": [in_bytes(9)]}, b"1234", "'item': binary_data_size"),
        ({"inputs": [in_bytes(-1)]}, b"1234", "'item': binary_data_size"),
        ({"inputs": [in_bytes(5)]}, b"\x09\0\0\0a", "'item': value 0 is longer"),
        ({"inputs": [in_bytes(5)]}, b"\x01\0\0\0\xff", "'item': value 0 is not UTF-8"),
        ({"inputs": [in_bytes(5, datatype="INT32")]}, b"12345", "'item': 5 bytes"),
    ],
)
def test_a_bad_tensor_is_named(body, raw, named, server):
    head = json.dumps(body).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    response = server.post(INFER, content=head + raw, headers=headers)
    assert response.status_code == (413 if named == "--max-rows" else 400)
    assert named in response.json()["error"]


@pytest.mark.parametrize("length", ["3", "-1", "two", "9" * 5000], ids=lambda text: text[:3])
def test_a_bad_length_of_the_json_is_named(length, server):
    headers = {"Inference-Header-Content-Length": length}
    response = server.post(INFER, content=b"{}", headers=headers)
    assert response.status_code == 400
    assert "Inference-Header-Content-Length" in response.json()["error"]


def test_the_manuals_example_runs(tmp_path_factory):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.DOTALL)
    with serving_in_thread(exported(tmp_path_factory, "towers")) as server:
        exec(code.replace("localhost:8000", server.base_url.netloc.decode()), names := {})
    assert names["scores"].shape == (2,)


def test_a_body_may_name_the_model_as_kserves_client_does(server, ranking):
    inputs = [it._get_tensor() for it in inputs_of(TENSORS, lambda name: False)]
    inputs[-2]["data"][-1] = None
    body = {"id": "1", "model_name": "recsys", "inputs": inputs}
    assert server.answer(INFER, **body)["outputs"][0]["data"] == pytest.approx(scores_of(ranking))
    assert server.post(INFER, json=body | {"model_name": "other"}).status_code == 404
