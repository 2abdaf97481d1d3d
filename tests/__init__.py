from tools import local_only

local_only.apply()
