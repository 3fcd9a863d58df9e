"""Workbooks as other libraries write them. Each keyword is a sheet, and holds its rows."""

import io
from datetime import datetime


def xlsx(**sheets):
    import openpyxl

    book, file = openpyxl.Workbook(write_only=True), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def ods(**sheets):
    from odf.opendocument import OpenDocumentSpreadsheet
    from odf.table import Table, TableCell, TableRow

    def cell(value):
        if isinstance(value, datetime):
            return TableCell(valuetype="date", datevalue=value.isoformat())
        if isinstance(value, str):
            return TableCell(valuetype="string", stringvalue=value)
        return TableCell(valuetype="float", value=value)

    book, file = OpenDocumentSpreadsheet(), io.BytesIO()
    for name, rows in sheets.items():
        book.spreadsheet.addElement(table := Table(name=name))
        for values in rows:
            table.addElement(row := TableRow())
            for value in values:
                row.addElement(cell(value))
    book.write(file)
    return file.getvalue()
