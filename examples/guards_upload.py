"""Guarded uploads in FastAPI. It needs `pip install fastapi python-multipart uvicorn`.

CLAMD_URL=tcp://127.0.0.1:3310 uvicorn examples.guards_upload:app
curl -F file=@contract.docx http://127.0.0.1:8000/contracts
"""

import os

from fastapi import FastAPI, Request, UploadFile
from fastapi.responses import JSONResponse

from tidegate import TidegateError
from tidegate.guards import check_docx, check_pdf

app = FastAPI()


@app.exception_handler(TidegateError)
def refuse(request: Request, error: TidegateError):
    body = {"code": error.code, "message": error.message, "details": error.details}
    return JSONResponse(body, error.status, error.headers)


# FastAPI runs a plain `def` in a thread, so the event loop goes on while a guard works.
@app.post("/contracts")
def upload_contract(file: UploadFile):
    text = check_docx(file.file)["text"]
    return {"name": file.filename, "words": len(text.split())}


@app.post("/purchase-orders")
def upload_purchase_order(file: UploadFile):
    result = check_pdf(file.file, scanner=os.environ.get("CLAMD_URL"))
    return {"name": file.filename, "scanned": result["scanned"]}
